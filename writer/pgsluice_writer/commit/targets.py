"""Fetches the definition of a partial or expression index, which ON CONFLICT has to repeat. No I/O.

The server locks a table to print one of its expressions. Loading the catalog must wait for no lock, so it is left to
the first batch that needs the definition, which would have to wait for that table anyway.
"""

from collections.abc import Iterable, Sequence

from pgsluice_writer.catalog.model import Table
from pgsluice_writer.errors import Cause, Setback
from pgsluice_writer.forms.command import Command, Reply
from pgsluice_writer.statement.statement import Statement

_DEFINITION = b"""
    select (select '(' || string_agg('(' || pg_get_indexdef(indexrelid, at, false) || ')', ', ' order by at) || ')'
            from generate_series(1, indnkeyatts) at) || coalesce(' where ' || pg_get_expr(indpred, indrelid), '')
    from pg_catalog.pg_index where indexrelid = $1"""


class UndefinedTargets:
    def __init__(self, statements: Iterable[Statement]) -> None:
        targets = {(each.table, each.defined_target.oid) for each in statements if each.defined_target}
        self._wanted: list[tuple[Table, int]] = [(table, oid) for table, oid in targets if oid not in table.target_sql]
        self.commands = [Command(_DEFINITION, [b"%d" % oid], wants_reply=True) for _, oid in self._wanted]

    def define(self, replies: Sequence[Reply]) -> None:
        for (table, oid), reply in zip(self._wanted, replies, strict=True):
            if not reply.rows or (definition := reply.rows[0][0]) is None:
                raise Setback(Cause.CATALOG, "an index was dropped")
            table.target_sql[oid] = definition.decode()
