"""The store's tables. Any change needs a new file in migrations/versions. Times are Unix time."""

import sqlalchemy as sa

metadata = sa.MetaData()

keys = sa.Table(
    "keys",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.String, nullable=False),
    sa.Column("digest", sa.String, nullable=False, unique=True),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revoked_at", sa.Double),
    sa.Column("recorded", sa.Boolean, nullable=False),
    # In these three, NULL means no limit.
    sa.Column("models", sa.JSON(none_as_null=True)),
    sa.Column("requests_per_minute", sa.Integer),
    sa.Column("credit", sa.BigInteger),
    # When the key's requests so far would have ended at exactly its rate.
    sa.Column("rate_due_at", sa.Double, nullable=False, server_default="0"),
    sa.Column("expires_at", sa.Double),
    # The secret before the last rotation, and when its overlap ends.
    sa.Column("old_digest", sa.String),
    sa.Column("old_expires_at", sa.Double),
)
in_use = keys.c.revoked_at.is_(None)
sa.Index("keys_name", keys.c.name, unique=True, sqlite_where=in_use, postgresql_where=in_use)

# A lease on credit until it is settled; then it stays a while, so that a retry is recognised.
charges = sa.Table(
    "charges",
    metadata,
    sa.Column("call_id", sa.String, primary_key=True),
    sa.Column("attempt_id", sa.String, nullable=False),
    sa.Column("key_id", sa.ForeignKey("keys.id"), nullable=False),
    sa.Column("request_id", sa.String, nullable=False),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    sa.Column("settled", sa.Boolean, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False, index=True),
    sa.Index("charges_key", "key_id", "settled"),
)

recordings = sa.Table(
    "recordings",
    metadata,
    sa.Column("call_id", sa.String, primary_key=True),
    sa.Column("key_id", sa.ForeignKey("keys.id"), nullable=False),
    sa.Column("request_id", sa.String, nullable=False, index=True),
    sa.Column("created_at", sa.Double, nullable=False, index=True),
    sa.Column("request", sa.LargeBinary, nullable=False),  # An EvaluateRequest.
    sa.Column("response", sa.LargeBinary, nullable=False),  # An EvaluateResponse.
)
