"""SQLAlchemy's own statements, queued: `queued(session, db).execute(update(Account).values(hits=Account.hits + 1))`."""

from pgsluice.sqlalchemy.calls import AsyncQueued, Queued, queued

__all__ = ["AsyncQueued", "Queued", "queued"]
