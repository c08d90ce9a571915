"""When two spellings are the same text."""

import unicodedata


def folded(text: str) -> str:
    """The same whatever the letter case and the spacing."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
