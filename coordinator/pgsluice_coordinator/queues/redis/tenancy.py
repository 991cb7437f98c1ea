"""Ties a Redis queue to one database and one leader, and records what either server has lost.

The queue remembers its database's identity. A physical copy has the same identity, and must, since a promoted
standby is such a copy. Two more things tell a failover from a clone.

1. The queue remembers the server that it was last drained into, and the addresses that led there. A failover is
   another server at a known address. Another server at another address has to be adopted.
2. An address such as `localhost` can mean either. So the leader renews a record while its lease holds, and a leader
   on another server watches that: if it lapses this was a failover, and if it is renewed there are two live copies.
"""

import logging
import secrets
import time
from dataclasses import replace

import anyio

from pgsluice.errors import InvalidSetting
from pgsluice.queues.redis.connection import Script
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.installation import Frequent
from pgsluice_coordinator.lease import BEAT_SECONDS
from pgsluice_coordinator.losses import Loss, destinations_json, record_loss
from pgsluice_coordinator.queues import HighWater, Leadership
from pgsluice_coordinator.queues.redis import history
from pgsluice_coordinator.queues.redis.client import RedisClient
from pgsluice_coordinator.queues.redis.entries import POSITIONS_A_SECOND
from pgsluice_coordinator.queues.redis.history import QueueRecord
from pgsluice_writer.errors import Cause, Setback
from pgsluice_writer.schema import LEASE_SECONDS

log = logging.getLogger("pgsluice")

ATTACH, DETACH, RECORD, SET_FIELD = (
    Script(__package__, f"{name}.lua") for name in ("attach", "detach", "record", "set_field")
)

# The cluster's id tells a database from a copy that was restored elsewhere, and stays through a failover.
_IDENTITY = """select concat_ws(' ', current_database(), (select system_identifier from pg_control_system()), id)
               from {schema}.installation"""
_MARKS = """select queue, witnessed, position, backlog, address = %s from {schema}.high_water order by noted_at desc"""
_STORE_MARK = Frequent("""
    insert into {schema}.high_water (queue, address, witnessed, position, backlog)
    select %s, %s, %s, %s, %s::jsonb from set_config('synchronous_commit', 'off', true)
    on conflict (queue) do update set (address, witnessed, position, backlog, noted_at)
        = (excluded.address, excluded.witnessed, excluded.position, excluded.backlog, now())""")
_LOST_COMMITS = """
    select (select max(moved_at) from {schema}.marks), now()
    where exists(
        select from unnest(%s::text[], %s::uuid[], %s::int8[]) known(producer, channel, reached)
        left join {schema}.marks using (producer, channel) where coalesce(last, 0) < reached)"""


class Tenancy:
    def __init__(self, redis: RedisClient, database: Database) -> None:
        self._redis, self._database = redis, database
        self._stored: HighWater | None = None
        self.identity = self.leader = ""
        """As the queue has them while we are attached. A tool is no leader."""

    async def read_record(self) -> QueueRecord:
        return QueueRecord.of(await self._redis.run(RECORD))

    async def attach(self, leadership: Leadership | None, adopt: bool) -> None:
        [(self.identity,)] = await self._database.fetch(_IDENTITY)
        marks = await self._read_marks(leadership.high_water if leadership else HighWater())
        record = await self.read_record()
        if not adopt:
            self._check_identity(record)
            servers_reached = {self._database.connection.incarnation, *(leadership.incarnations if leadership else ())}
            self._check_address(record, servers_reached)
            record = await self._outwait_other_server(record, servers_reached)
        if leadership is None:
            return
        mark = history.mark_to_compare(record, marks)
        for loss in (losses := await self._losses(record, mark)):
            await record_loss(self._database, loss)
        if any(loss.server == "database" for loss in losses) or not self._has_same_installation(record):
            await self._redis.run(SET_FIELD, "commits", "")
        self.leader = f"{self._database.connection.incarnation} {leadership.holder}"
        queue_id, floor = record.id or secrets.token_hex(8), mark.position if mark else 0
        addresses = self._database.installation.addresses.union(() if adopt else record.addresses)
        server = self._database.connection.incarnation, "\n".join(sorted(addresses))
        arguments = record.database, record.leader, self.identity, self.leader, queue_id, floor, *server
        if not (next_position := await self._redis.run(ATTACH, *arguments, repeatable=False)):
            raise Setback(Cause.OVERTAKEN, "another process attached to the queue at the same moment")
        leadership.high_water = HighWater(queue_id, next_position - 1, next_position - 1)
        await self.store(leadership.high_water)

    async def unrecorded_losses(self) -> list[Loss]:
        [(self.identity,)] = await self._database.fetch(_IDENTITY)
        marks, record = await self._read_marks(HighWater()), await self.read_record()
        if record.database not in ("", self.identity):
            return []
        found = await self._losses(record, history.mark_to_compare(record, marks))
        return found or list(filter(None, [history.forgotten_writes(record)]))

    async def record_forgotten_writes(self, count: int) -> None:
        await self._database.fetch(
            "select {schema}.note_forgotten_writes('queue'), set_config('synchronous_commit', 'local', true)"
        )
        await self._redis.run(SET_FIELD, "losses_reported", count)
        log.error("the queue forgot writes that it had accepted: see `pgsluice losses list`")

    async def store(self, mark: HighWater) -> None:
        if mark != self._stored:
            address, backlog = str(self._redis.connection.address), destinations_json(mark.backlog)
            await self._database.fetch(_STORE_MARK, mark.queue, address, mark.witnessed, mark.position, backlog)
            self._stored = replace(mark)

    async def detach(self) -> None:
        await self._redis.run(DETACH, self.leader)

    def _check_identity(self, record: QueueRecord) -> None:
        if record.database not in ("", self.identity):
            raise InvalidSetting(
                f"this queue belongs to another database ({record.database.rsplit(' ', 2)[0]!r}), or another copy "
                "of this one: check the URLs and the name or, after pg_upgrade or a restored dump, run "
                "`pgsluice serve --adopt-queue` to drain it here"
            )

    def _check_address(self, record: QueueRecord, servers_reached: set[str]) -> None:
        if history.may_be_a_clone(record, self._database.installation.addresses, servers_reached):
            raise InvalidSetting(
                f"this queue was drained into a server at {' or '.join(map(repr, sorted(record.addresses)))}, so this "
                "one may be a clone: give it a queue of its own or, if the database has moved here, run "
                "`pgsluice serve --adopt-queue` once"
            )

    async def _outwait_other_server(self, first: QueueRecord, servers_reached: set[str]) -> QueueRecord:
        """Returns once no leader on another database server can be alive."""
        if not first.leader or first.leader.partition(" ")[0] in servers_reached:
            return first
        age = max(0.0, (first.now - first.leader_at) / POSITIONS_A_SECOND)
        record, lapses_at = first, time.monotonic() + LEASE_SECONDS - age
        while time.monotonic() < lapses_at and record.leader:
            await anyio.sleep(BEAT_SECONDS)
            record = await self.read_record()
            if record.leader and record.leader_at != first.leader_at:
                raise InvalidSetting(
                    "a running service drains this queue into another copy of this database, so this one is a clone: "
                    "give it a queue of its own, or run `pgsluice serve --adopt-queue` to take the queue away"
                )
        self._check_identity(record)
        return record

    async def _read_marks(self, remembered: HighWater) -> list[tuple[HighWater, bool]]:
        """Read these before the queue's record, or another leader's progress in between would look like a loss."""
        rows = await self._database.fetch(_MARKS, str(self._redis.connection.address))
        marks = [(HighWater(*mark), same_address) for *mark, same_address in rows]
        if remembered.queue and (not marks or marks[0][0].queue == remembered.queue):
            marks.insert(0, (remembered, True))  # What this process saw last is newer than what it stored.
        return marks

    def _has_same_installation(self, record: QueueRecord) -> bool:
        """A restored dump keeps the installation's id. Any other database never had this queue's commits."""
        return record.database.rpartition(" ")[2] == self.identity.rpartition(" ")[2]

    async def _losses(self, record: QueueRecord, mark: HighWater | None) -> list[Loss]:
        found = list(filter(None, [history.queue_loss(record, mark)]))
        if record.commits and self._has_same_installation(record):
            columns = map(list, zip(*record.commits, strict=True))
            found += [
                history.database_loss(record, *row) for row in await self._database.fetch(_LOST_COMMITS, *columns)
            ]
        return found
