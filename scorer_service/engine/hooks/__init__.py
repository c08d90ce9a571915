"""What plugs the tree into an unmodified transformers model."""
