"""Runs a function call. The function is looked up each time, so nothing can go stale."""

import msgspec

from pgsluice.wire.message import Shape
from pgsluice.wire.names import Name, quote_identifier
from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.batch import Entry, Part
from pgsluice_writer.catalog.describe import is_forbidden
from pgsluice_writer.commit.session import Command, Runner
from pgsluice_writer.commit.transaction import Transactions
from pgsluice_writer.decode.body import rows_of
from pgsluice_writer.decode.runs import key_digest
from pgsluice_writer.errors import Fault, Refused, setback_for
from pgsluice_writer.forms.json_values import as_json, holds_json
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.ledger.failures import Failure
from pgsluice_writer.order.row_keys import Row

_CANDIDATES = b"""
    select json_build_object(
        'schema', nspname, 'note', obj_description(n.oid, 'pg_namespace'), 'procedure', prokind = 'p',
        'types', proargtypes::oid[]::int8[],
        'names', array(
            select name from unnest(proargnames, proargmodes) argument(name, mode)
            where coalesce(mode, 'i') in ('i', 'b', 'v')))
    from pg_proc join pg_namespace n on n.oid = pronamespace
    where proname = $2::text::name and coalesce(nspname = $1::text, nspname = any(current_schemas(true)))
    order by array_position(current_schemas(true), nspname)"""


class Candidate(msgspec.Struct):
    schema: str
    note: str | None
    procedure: bool
    types: list[int]
    names: list[str | None]

    def takes_json(self, position: int, name: str) -> bool:
        if name:
            position = self.names.index(name) if name in self.names else len(self.types)
        return position < len(self.types) and self.types[position] in oids.JSONS


def is_call(entry: Entry) -> bool:
    return bool(entry.runs) and entry.runs[0][0].operation == "call"


async def commit_call(transactions: Transactions, part: Part) -> None:
    fault, digests = None, []
    try:
        command, digest = await prepare_call(transactions.session, transactions.binder, part)
    except Refused as refused:
        fault = refused.fault
        await transactions.begin()
    else:
        if digest and await transactions.taken_keys([digest]):
            transactions.outcome.deduplicated = 1
            await transactions.begin()
        else:
            fault = await transactions.attempt_alone([], [command])
            digests = [digest] if digest and not fault else []
    await transactions.commit([part], digests=digests, failures=[Failure(part, fault)] if fault else [])


async def prepare_call(runner: Runner, binder: Binder, part: Part) -> tuple[Command, str | None]:
    """Returns the statement and the digest of the idempotency key. Raises Refused if there can be no such call."""
    entry, shape = part.entry, part.entry.runs[0][0]
    try:
        [reply] = await runner.run([binder.bind(_CANDIDATES, shape.table)])
    except Refused as refused:
        raise setback_for(refused.fault) or refused from None
    candidates = [msgspec.json.decode(document or b"", type=Candidate) for (document,) in reply.rows]
    command = _command(binder, shape, rows_of(entry)[0][part.start], candidates)
    return command, entry.key and key_digest(entry.key, "call", {Name(candidates[0].schema, shape.table.name)})


def _command(binder: Binder, shape: Shape, values: Row, candidates: list[Candidate]) -> Command:
    allowed = [each for each in candidates if not is_forbidden(each.schema, each.note)]
    name = shape.table
    if not candidates:
        raise Refused(Fault("42883", f'there is no function "{name}"'))
    if not allowed:
        raise Refused(Fault("42501", f"{name} belongs to PostgreSQL or to pgsluice, and producers may not call it"))
    if len(allowed) < len(candidates):
        # Unqualified, the server might choose a system function of that name.
        name = Name(allowed[0].schema, name.name)
    arguments = ", ".join(
        f"{quote_identifier(label)} => ${at + 1}" if label else f"${at + 1}" for at, label in enumerate(shape.columns)
    )
    verb = "call" if all(each.procedure for each in allowed) else "select"
    bound = [
        _argument(value, all(each.takes_json(at, label) for each in allowed))
        for at, (label, value) in enumerate(zip(shape.columns, values, strict=True))
    ]
    return binder.bind(f"{verb} {name.sql}({arguments})".encode(), bound)


def _argument(value: object, takes_json: bool) -> object:
    if takes_json or holds_json(value):
        value = as_json(value)
    # As untyped text it serves a json parameter as well as a jsonb one.
    return value.text if takes_json and isinstance(value, Typed) and value.oid in oids.JSONS else value
