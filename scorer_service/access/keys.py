"""Keys as they are stored, and the changes that an operator makes to them."""

import hashlib
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields

import sqlalchemy as sa

from scorer_service.access.schema import in_use, keys
from scorer_service.errors import SetupError

MAX_CREDIT = 2**62


@dataclass(frozen=True)
class Key:
    id: int
    name: str
    digest: str
    created_at: float = 0
    revoked_at: float | None = None
    recorded: bool = False
    models: Sequence[str] | None = None
    requests_per_minute: int | None = None
    credit: int | None = None
    expires_at: float | None = None
    old_digest: str | None = None
    old_expires_at: float | None = None

    def has_expired(self, digest: str) -> bool:
        """`digest` is its own, or the one that it had before its last rotation."""
        ends = self.expires_at, None if digest == self.digest else self.old_expires_at
        return any(end is not None and end <= time.time() for end in ends)

    def allows(self, *model_names: str) -> bool:
        return self.models is None or any(name in self.models for name in model_names)


_SELECT = sa.select(*(keys.c[field.name] for field in fields(Key))).order_by(keys.c.id)


def digest_of(secret: str) -> str:
    """Stored keys are 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def all_keys(connection: sa.Connection) -> list[Key]:
    return [Key(*row) for row in connection.execute(_SELECT)]


def find_key(connection: sa.Connection, name: str) -> Key:
    """The key in use under that name, locked until the transaction ends."""
    row = connection.execute(_SELECT.where(in_use, keys.c.name == name).with_for_update()).first()
    if row is None:
        raise SetupError(f"no key in use is named {name!r}; see scorer keys list")
    return Key(*row)


def add_key(
    connection: sa.Connection, name: str, secret: str, recorded: bool = False, **limits: object
) -> None:
    if not re.fullmatch(r"\w[\w.@ -]{0,63}", name):
        raise SetupError("a key's name is 1 to 64 letters, digits, spaces or ._@-")
    values = {"name": name, "digest": digest_of(secret), "created_at": time.time()}
    try:
        connection.execute(keys.insert().values(**values, **limits, recorded=recorded))
    except sa.exc.IntegrityError:
        raise SetupError(
            f"a key named {name!r} is in use; revoke it or choose another name"
        ) from None


def change_key(connection: sa.Connection, key_id: int, **values: object) -> None:
    connection.execute(keys.update().where(keys.c.id == key_id).values(**values))
