"""Whether the database has connections for every worker that the bounds allow."""

from typing import NamedTuple

from pgsluice_coordinator.settings import Settings
from pgsluice_ops.target import Connection, Target

# A leader always holds these two: its heartbeat's and its own loop's.
STEADY_CONNECTIONS = 2
# Listening for a PostgreSQL queue, housekeeping, looking many tables up, and answering a scrape.
OTHER_CONNECTIONS = 4

# Other roles' sessions show their database and user to anyone. This session is left out. -1 means no limit.
_LIMITS = """
    with others as (select datname, usename from pg_stat_activity
                    where datid is not null and usesysid is not null and pid <> pg_backend_pid())
    select 'max_connections', current_setting('max_connections')::int
        - current_setting('superuser_reserved_connections')::int
        - coalesce(current_setting('reserved_connections', true)::int, 0) - (select count(*) from others)
    union all
    select 'the role''s CONNECTION LIMIT', rolconnlimit - (select count(*) from others where usename = session_user)
    from pg_roles where rolname = session_user and rolconnlimit >= 0 and not rolsuper
    union all
    select 'the database''s CONNECTION LIMIT', datconnlimit - (select count(*) from others where datname = d.datname)
    from pg_database d, pg_roles
    where datname = current_database() and datconnlimit >= 0 and rolname = session_user and not rolsuper
    order by 2 limit 1"""


class Headroom(NamedTuple):
    needed: int
    available: int
    """Those that are free, and those that the leader already has."""
    limit: str
    least: int = STEADY_CONNECTIONS + 2
    """For one worker in each lane."""

    @property
    def shortage(self) -> str | None:
        if self.needed <= self.available:
            return None
        return (
            f"at its bounds the service needs {self.needed} connections, and {self.available} are free for it: "
            f"lower them with `pgsluice bounds`, or raise {self.limit}"
        )


async def headroom(target: Target, connection: Connection, settings: Settings, installed: bool) -> Headroom:
    [(limit, free)] = await target.fetch(connection, _LIMITS)
    if installed and (leader := await target.leader(connection)):
        free += STEADY_CONNECTIONS + sum(lane.workers for lane in leader.report.lanes.values())
    needed = settings.row.max + settings.bulk.max + STEADY_CONNECTIONS + OTHER_CONNECTIONS
    return Headroom(needed, max(0, free), limit)
