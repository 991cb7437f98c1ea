"""Real PostgreSQL and Redis servers in a private folder, for the demo, local development and tests."""

from pgsluice_ops.servers.pair import ServerUrls, private_servers
from pgsluice_ops.servers.postgres import PrivatePostgres
from pgsluice_ops.servers.programs import ServerError, postgres_program
from pgsluice_ops.servers.redis import PrivateRedis

__all__ = [
    "PrivatePostgres",
    "PrivateRedis",
    "ServerError",
    "ServerUrls",
    "postgres_program",
    "private_servers",
]
