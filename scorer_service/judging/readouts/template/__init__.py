"""A trained checkpoint's own prompt, which is data in the flide-template-v1 format."""
