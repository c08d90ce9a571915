"""A new key, and the file in the data folder that holds the first one."""

import secrets
from pathlib import Path

from scorer_service.errors import SetupError


def new_key() -> str:
    return f"sk-{secrets.token_urlsafe(32)}"


def key_path(data_dir: Path) -> Path:
    return data_dir / "api-key"


def read_key(data_dir: Path) -> str | None:
    path = key_path(data_dir)
    if not path.exists():
        return None
    if not (key := path.read_text("utf-8-sig").strip()):
        raise SetupError(f"{path} is empty; delete it to get a new key")
    return key
