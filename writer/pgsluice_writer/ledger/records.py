"""The statements with which a transaction accounts for its writes. No I/O."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

from pgsluice.wire.message import Verdict
from pgsluice_writer.batch import Part
from pgsluice_writer.catalog.model import Table, fingerprints
from pgsluice_writer.commit.session import Command
from pgsluice_writer.forms.arrays import array_literal
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import FailedRow
from pgsluice_writer.ledger.schema import own_sql
from pgsluice_writer.statement.statement import Template

CATALOG_CHANGED, ALREADY_APPLIED = "SL001", "SL002"


@lru_cache(maxsize=16_384)
def channel_id(channel: str) -> str:
    """A transaction's channel can be too long for an index."""
    return hashlib.blake2b(channel.encode(), digest_size=16).hexdigest()


def progress_of(parts: Sequence[Part]) -> dict[tuple[str, str], tuple[int, int]]:
    """The first and last sequence number, by producer and channel."""
    keys = list(map(attrgetter("entry.producer", "entry.channel"), parts))
    firsts, lasts = (dict(zip(reversed(keys), reversed(parts), strict=True)), dict(zip(keys, parts, strict=True)))
    return {
        key: (firsts[key].entry.first + firsts[key].start, last.entry.first + last.stop - 1)
        for key, last in lasts.items()
    }


class Ledger:
    def __init__(self, name: str, queue_in_database: bool) -> None:
        self.name, self._queue_in_database = name, queue_in_database

    def claim(self, parts: Sequence[Part]) -> Command:
        """Fails with ALREADY_APPLIED unless this transaction is the only one ever to apply `parts`."""
        if self._queue_in_database:
            claims: dict[tuple[str, int], list[int]] = {}
            for part in parts:
                claims.setdefault((part.entry.producer, part.entry.first), [part.start, 0])[1] = part.stop
            rows = [(*message, *span) for message, span in claims.items()]
            return self._with_arrays("select {schema}.claim_messages($1, $2, $3, $4)", rows)
        marks = [(producer, channel_id(channel), *span) for (producer, channel), span in progress_of(parts).items()]
        return self._with_arrays("select {schema}.move_marks($1, $2, $3, $4)", sorted(marks))

    @property
    def barrier(self) -> Command:
        """Once it has committed, all that was visible before it is durable."""
        return Command(self._sql("select {schema}.barrier()"))

    def check_catalog(self, tables: Iterable[Table]) -> Command:
        """Fails with CATALOG_CHANGED. It runs after the writes, whose locks keep its answer true."""
        return Command(self._sql("select {schema}.check_catalog($1)"), [fingerprints(tables)])

    def find_keys(self, digests: Collection[str]) -> Command:
        sql = "select replace(digest::text, '-', '') from {schema}.idempotency_keys where digest = any($1)"
        return self._with_arrays(sql, [(digest,) for digest in digests])

    def claim_keys(self, digests: Collection[str]) -> Command:
        sql = "insert into {schema}.idempotency_keys (digest) select unnest($1::uuid[])"
        return self._with_arrays(sql, [(digest,) for digest in sorted(digests)])

    def note_use(self, binder: Binder, templates: Iterable[Template]) -> Iterator[Command]:
        """Records each privilege and search the first time that a table's writes use it."""
        written = self._sql(
            "insert into {schema}.written values ($2, $1, $3, {schema}.find_relation(null, $2) is not null)"
            " on conflict do nothing"
        )
        searched = self._sql("insert into {schema}.searches values ($1, $2, $3) on conflict do nothing")
        fresh = {(*each.table.name, use) for each in templates for use in each.uses - each.table.uses_on_record}
        for schema, name, use in sorted(fresh, key=str):
            is_privilege = isinstance(use, str)
            yield binder.bind(written if is_privilege else searched, [schema, name, use if is_privilege else list(use)])

    def keep_failed(self, binder: Binder, rows: Iterable[FailedRow]) -> Iterator[Command]:
        marks = ", ".join(f"${number}" for number in range(1, len(FailedRow._fields) + 1))
        sql = self._sql(f"insert into {{schema}}.failed ({', '.join(FailedRow._fields)}) values ({marks})")
        return (binder.bind(sql, row) for row in rows)

    def keep_verdicts(self, verdicts: Iterable[tuple[str, Verdict]]) -> Command:
        return self._with_arrays(
            "insert into {schema}.verdicts (producer, first, last, sqlstate, message)"
            " select * from unnest($1::text[], $2::int8[], $3::int8[], $4::text[], $5::text[])",
            [(producer, each.first, each.last, each.sqlstate, each.message) for producer, each in verdicts],
        )

    def _with_arrays(self, sql: str, rows: Sequence[Sequence[Any]]) -> Command:
        return Command(self._sql(sql), [array_literal(column, {str, int}) for column in zip(*rows, strict=True)])

    def _sql(self, sql: str) -> bytes:
        return own_sql(sql, self.name).encode()
