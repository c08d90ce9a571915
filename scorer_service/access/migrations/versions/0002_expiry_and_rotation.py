"""Keys can expire, and keep their earlier secret for a while."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("keys", sa.Column("expires_at", sa.Double))
    op.add_column("keys", sa.Column("old_digest", sa.String))
    op.add_column("keys", sa.Column("old_expires_at", sa.Double))
