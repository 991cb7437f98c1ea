"""The statements with which a transaction accounts for its writes. No I/O."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any
from weakref import WeakSet

import msgspec

from pgsluice.wire.message import Result
from pgsluice.wire.returned import ReturnedValues
from pgsluice_writer.array_text import array_literal
from pgsluice_writer.aside.wanted import RowLock
from pgsluice_writer.batch import AsideWrite, Part
from pgsluice_writer.catalog.fingerprint import arguments_of, rank_of
from pgsluice_writer.catalog.load import VERSIONS
from pgsluice_writer.catalog.model import Table
from pgsluice_writer.forms.command import MANY_WRITES, Command, Rows
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import FailedRow
from pgsluice_writer.ledger.followers import Doubt, Follower
from pgsluice_writer.resources import own_sql
from pgsluice_writer.statement.statement import Statement

_HOLD_RECEIPTS = "select {schema}.hold_receipts($1, $2, $3)"
_NOTE_AWAITING = """insert into {schema}.awaiting as a (relation) select unnest($1::oid[])
                    on conflict (relation) do update set is_watched = true where not a.is_watched"""
_NOTE_RETRIED = """update {schema}.failed f set retried_at = now(), retry_sqlstate = x.code, retry_message = x.message
                   from unnest($1::int8[], $2::text[], $3::text[]) x(id, code, message) where f.id = x.id"""
_SET_ASIDE = "select {schema}.set_aside($1, $2, $3, $4, $5, $6, $7, $8, $9)"
_KEEP_FOLLOWERS = "select {schema}.keep_followers($1, $2, $3, $4, $5, $6, $7)"
_FAILED = {name: f"${number}" for number, name in enumerate(FailedRow._fields[:-1], 1)}
_FAILED["versions"] = f"{{schema}}.row_versions({_FAILED['versions']}, {_FAILED['settings']})"
_FAILED["creates_in"] += "::oid[]::regclass[]"
_KEEP_FAILED = f"""
    with kept as (
        insert into {{schema}}.failed ({", ".join(_FAILED)}) values ({", ".join(_FAILED.values())}) returning id),
    noted as (
        insert into {{schema}}.traits (failed_id, trait, creates)
        select id, key::int8, value::bool from kept, json_each_text(${len(FailedRow._fields)}))
    select id from kept"""


@lru_cache(maxsize=16_384)
def channel_id(channel: str) -> str:
    """A transaction's channel can be too long for an index."""
    return hashlib.blake2b(channel.encode(), digest_size=16).hexdigest()


def progress_of(parts: Sequence[Part]) -> dict[tuple[str, str], tuple[int, int]]:
    """The first and last sequence number, by producer and channel."""
    firsts: dict[tuple[str, str], Part] = {}
    lasts: dict[tuple[str, str], Part] = {}
    for part in parts:
        key = part.message.producer, part.message.channel
        if key not in lasts:
            firsts[key] = part
        lasts[key] = part
    return {key: (firsts[key].numbers[0], last.numbers[1]) for key, last in lasts.items()}


@lru_cache(maxsize=64)
def _catalog_arrays(tables: frozenset[Table]) -> list[bytes]:
    """If two of them were described from different versions of one object, both are expected, so the check fails."""
    expected = sorted(frozenset().union(*(table.fingerprint for table in tables)), key=lambda each: rank_of(each[0]))
    arrays = [*arguments_of([watched for watched, _ in expected]), [version for _, version in expected]]
    return [array_literal(each, {int, str}) for each in arrays]


def _note_id(ids: dict[tuple[str, int], int], write: tuple[str, int], rows: Rows) -> None:
    ids[write] = int(rows[0][0] or 0)


def _name_of(call: Statement) -> list[bytes | None]:
    return [None if part is None else part.encode() for part in call.shape.table]


class Ledger:
    def __init__(self, name: str, queue_in_database: bool, incarnation: str | None = None) -> None:
        """`incarnation` is the server that the leader has checked for losses. Writing to another could hide one."""
        self.name, self._queue_in_database, self.incarnation = name, queue_in_database, incarnation
        self._on_record = WeakSet[Statement]()
        """Those whose uses have been recorded. A table that is described again has new ones."""

    @cached_property
    def of_aside(self) -> "Ledger":
        return _AsideLedger(self.name, self._queue_in_database, self.incarnation)

    def claim(self, parts: Sequence[Part]) -> Command:
        """It fails with ALREADY_APPLIED unless this transaction is the only one ever to apply `parts`."""
        if self._queue_in_database:
            claims: dict[tuple[str, int], list[int]] = {}
            for part in parts:
                claims.setdefault((part.message.producer, part.message.first), [part.start, 0])[1] = part.stop
            rows = [(*message, *span) for message, span in claims.items()]
            return self._with_arrays("select {schema}.claim_messages($1, $2, $3, $4)", rows, is_kept=True)
        marks = [(producer, channel_id(channel), *span) for (producer, channel), span in progress_of(parts).items()]
        return self._with_arrays("select {schema}.move_marks($1, $2, $3, $4)", sorted(marks), is_kept=True)

    def claim_for_one(
        self, tag: str, lock_milliseconds: bytes | None, keeps_retries_out: bool
    ) -> Callable[[Part], Command]:
        """Returns what makes the first statement of a transaction that holds one write.

        That one statement does the work of `open_for_one` and `claim`, and if asked, of `keep_retries_out`.
        """
        opening, lock = (tag.encode(), lock_milliseconds), ", {schema}.keep_retries_out()" if keeps_retries_out else ""
        claim_part = self._sql("select {schema}.claim_one_part($1, $2, $3, $4, $5, $6, $7)" + lock)
        move_mark = self._sql("select {schema}.move_one_mark($1, $2, $3, $4, $5, $6)" + lock)

        def of_a_message(part: Part) -> Command:
            message = part.message
            numbers = b"%d" % message.first, b"%d" % part.start, b"%d" % part.stop
            is_last = b"t" if part.stop == message.rows else b"f"
            return Command(claim_part, (*opening, message.producer.encode(), *numbers, is_last))

        def of_a_mark(part: Part) -> Command:
            message, (first, last) = part.message, part.numbers
            mark = message.producer.encode(), channel_id(message.channel).encode()
            return Command(move_mark, (*opening, *mark, b"%d" % first, b"%d" % last))

        return of_a_message if self._queue_in_database else of_a_mark

    def open_for_one(self, tag: str, lock_milliseconds: bytes | None) -> Command:
        return Command(self._sql("select {schema}.open_for_one($1, $2)"), [tag.encode(), lock_milliseconds])

    def hold_receipts(self, parts: Sequence[Part]) -> list[Command]:
        """Redis learns of a commit only when the batch is acknowledged. The queue inside the database must be told."""
        rows = [(part.message.producer, *part.numbers) for part in parts]
        return [self._with_arrays(_HOLD_RECEIPTS, rows)] if self._queue_in_database else []

    @property
    def barrier(self) -> Command:
        """Once it has committed, all that was visible before it is durable."""
        return Command(self._sql("select {schema}.barrier()"))

    def check_catalog(self, tables: Iterable[Table]) -> Command:
        """It fails with CATALOG_CHANGED. Run after the writes, their locks keep its answer true until the commit."""
        return Command(
            self._sql(f"select {{schema}}.check_catalog({VERSIONS}, $10)"),
            _catalog_arrays(frozenset(tables)),
            is_kept=True,
        )

    def locked_among(self, rows: RowLock, keys: Sequence[Sequence[str]], waits: bool) -> Command:
        """Its reply has the numbers, from 1, of the keys whose rows are locked."""
        values = [b"%d" % rows.relation, array_literal(rows.columns, {str}), rows.mode.encode(), b"%d" % waits]
        sql = self._sql("select {schema}.locked_among($1::oid, $2, $3, $4, $5)")
        return Command(sql, [*values, msgspec.json.encode(keys)], write=MANY_WRITES, wants_reply=True, is_kept=True)

    def set_aside(self, writes: Sequence[AsideWrite], unless_locked: Collection[Hashable]) -> Command:
        """It fails as a lock timeout would if one of the families in `unless_locked` is locked as a whole."""
        rows = [
            (each.producer, each.first, each.rows, each.position, repr(each.accepted_at), each.channel, each.body.hex())
            for each, _ in writes
        ]
        command = self._with_arrays(
            _SET_ASIDE, [(*row, (each.drawn or b"").hex()) for row, each in zip(rows, writes, strict=True)]
        )
        command.values = [
            *command.values,
            array_literal([each for each in unless_locked if isinstance(each, int)], {int}),
        ]
        command.write, command.is_kept = MANY_WRITES, True
        return command

    def draw_ids(self, sequence: int, count: int, largest: int, is_wanted: bool) -> Command:
        values = [b"%d" % each for each in (sequence, count, largest, is_wanted)]
        sql = self._sql("select {schema}.draw_ids($1::oid, $2, $3, $4)")
        return Command(sql, values, write=MANY_WRITES, wants_reply=True, is_kept=True)

    def find_keys(self, digests: Collection[str]) -> Command:
        sql = "select replace(digest::text, '-', '') from {schema}.idempotency_keys where digest = any($1)"
        command = self._with_arrays(sql, [(digest,) for digest in digests])
        command.wants_reply = True
        return command

    def claim_keys(self, digests: Collection[str]) -> Command:
        sql = "insert into {schema}.idempotency_keys (digest) select unnest($1::uuid[])"
        return self._with_arrays(sql, [(digest,) for digest in sorted(digests)])

    def note_use(self, binder: Binder, statements: Collection[Statement]) -> Iterator[Command]:
        """Record each privilege, column and search the first time that a table's writes use it."""
        statements = [each for each in statements if each not in self._on_record]
        by_table = [pair for each in statements for pair in each.uses_by_table.items()]
        if uses := {(*table.name, *use) for table, own in by_table for use in own - table.uses_on_record}:
            yield self._with_arrays("select {schema}.note_uses($1, $2, $3, $4)", sorted(uses), is_kept=True)
        for each in statements:
            if each.verb == "call":
                yield Command(self._sql("select {schema}.note_call($1, $2)"), _name_of(each))
        searches = {(*s.table.name, s.search) for s in statements if s.search}
        searched = self._sql("insert into {schema}.searches values ($1, $2, $3) on conflict do nothing")
        for schema, name, columns in sorted(searches):
            yield binder.bind(searched, [schema, name, list(columns)])

    def note_recorded(self, statements: Iterable[Statement]) -> None:
        """After `note_use` has committed."""
        self._on_record.update(statements)

    def check_lost_uses(self, table: Table) -> Command:
        """It fails with RECORD_CHANGED."""
        known = array_literal([f"{lost.privilege} {lost.column}" for lost in table.lost_uses], {str})
        values = [(table.name.schema or "").encode(), table.name.name.encode(), known]
        return Command(self._sql("select {schema}.check_lost_uses($1, $2, $3)"), values)

    def check_lost_call(self, call: Statement, was_found: bool) -> Command:
        """It fails with GRANT_LOST."""
        values = [*_name_of(call), b"t" if was_found else b"f"]
        return Command(self._sql("select {schema}.check_lost_call($1, $2, $3)"), values)

    def keep_failed(
        self, binder: Binder, rows: Iterable[FailedRow], ids: dict[tuple[str, int], int]
    ) -> Iterator[Command]:
        """`ids` is given the id of each, by its producer and sequence number."""
        yield Command(self._sql("select {schema}.note_witness()"))
        for row in rows:
            command = binder.bind(self._sql(_KEEP_FAILED), row)
            command.take_rows = partial(_note_id, ids, (row.producer, row.sequence))
            yield command

    def note_awaiting(self, roots: Collection[int]) -> Command:
        return self._with_arrays(_NOTE_AWAITING, [(root,) for root in sorted(roots)], is_kept=True)

    def check_awaiting(self, tables: Collection[Table]) -> Command:
        """It fails with RECORD_CHANGED."""
        rows = [(table.root, int(table.is_awaiting)) for table in tables]
        return self._with_arrays("select {schema}.check_awaiting($1, $2)", rows, is_kept=True)

    def find_watched(self, traits: Sequence[int]) -> Command:
        """Its reply has those that a failed insert has too."""
        sql = self._sql("select {schema}.find_watched($1)")
        return Command(sql, [array_literal(traits, {int})], wants_reply=True, is_kept=True)

    def keep_followers(self, followers: Sequence[Follower]) -> Command:
        return self._with_arrays(_KEEP_FOLLOWERS, [each._replace(trait=each.trait or 0) for each in followers], True)

    def note_reach(self, reach: Doubt, before: int | None = None) -> Command:
        """It concerns the failed writes with lower ids than `before`, or all that there are."""
        roots, keys = ([pair[at] for pair in sorted(reach.keys)] for at in range(2))
        families = None if reach.families is None else [each for each in reach.families if isinstance(each, int)]
        arrays = [each if each is None else array_literal(each, {int}) for each in (roots, keys, families)]
        values = [*arrays, None if before is None else b"%d" % before]
        return Command(self._sql("select {schema}.note_reach($1, $2, $3, $4)"), values, is_kept=True)

    @property
    def keep_retries_out(self) -> Command:
        """Until the transaction ends, no failed write is retried."""
        return Command(self._sql("select {schema}.keep_retries_out()"), is_kept=True)

    def note_retried(self, rows: Sequence[tuple[int, str, str]]) -> Command:
        """Each has a failed write's id, and the SQLSTATE and message with which its retry ended."""
        return self._with_arrays(_NOTE_RETRIED, rows)

    def keep_results(self, results: Iterable[tuple[str, Result]]) -> Command:
        return self._with_arrays(
            "insert into {schema}.verdicts (producer, first, last, sqlstate, message)"
            " select * from unnest($1::text[], $2::int8[], $3::int8[], $4::text[], $5::text[])",
            [(producer, each.first, each.last, each.sqlstate, each.message) for producer, each in results],
        )

    def keep_returned(self, returned: Iterable[tuple[str, ReturnedValues]]) -> Command:
        return self._with_arrays(
            "insert into {schema}.returned (producer, number, data)"
            " select unnest($1::text[]), unnest($2::int8[]), decode(unnest($3::text[]), 'hex') on conflict do nothing",
            [(producer, each.number, each.data.hex()) for producer, each in returned],
            is_kept=True,
        )

    def _with_arrays(self, sql: str, rows: Sequence[Sequence[Any]], is_kept: bool = False) -> Command:
        arrays = [array_literal(column, {str, int}) for column in zip(*rows, strict=True)]
        return Command(self._sql(sql), arrays, is_kept=is_kept)

    def _sql(self, sql: str) -> bytes:
        return own_sql(sql, self.name).encode()


class _AsideLedger(Ledger):
    """For writes that are claimed from the table `aside`."""

    def claim(self, parts: Sequence[Part]) -> Command:
        holding = ", {schema}.hold_receipts($1, $2, $3)" if self._queue_in_database else ", $3::int8[]"
        rows = [(part.message.producer, *part.numbers) for part in parts]
        return self._with_arrays("select {schema}.claim_aside($1, $2)" + holding, rows, is_kept=True)

    def claim_for_one(
        self, tag: str, lock_milliseconds: bytes | None, keeps_retries_out: bool
    ) -> Callable[[Part], Command]:
        lock = ", {schema}.keep_retries_out()" if keeps_retries_out else ""
        sql = self._sql("select {schema}.open_for_one($1, $2), {schema}.claim_aside(array[$3], array[$4::int8])" + lock)
        return lambda part: Command(
            sql, (tag.encode(), lock_milliseconds, part.message.producer.encode(), b"%d" % part.message.first)
        )
