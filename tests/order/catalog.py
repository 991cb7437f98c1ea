"""Answers the catalog's queries for the model's schema. The product's own `describe` draws the conclusions."""

from dataclasses import replace
from functools import cache

from order import schema
from pgsluice.wire.names import Name
from pgsluice_writer import oids
from pgsluice_writer.catalog.describe import describe_function, describe_table
from pgsluice_writer.catalog.facts import FIRST_USER_OID, Attribute, Facts, Index, Meaning, Relation, Routine, Trigger
from pgsluice_writer.catalog.graph import Edges, ForeignKey, Graph
from pgsluice_writer.catalog.model import Column, FunctionName, Overload

_OIDS = {table: oid for oid, table in enumerate(schema.COLUMNS, FIRST_USER_OID)}
_NOW = Routine(1299, "now", "internal", schema="pg_catalog", volatility="s")
_TRIGGERS = {
    table: Routine(_OIDS[table] + 100, f"on_{table}", "plpgsql", source, is_trigger=True)
    for table, source in schema.TRIGGER_SOURCES.items()
}
_FUNCTIONS = {
    table: Routine(oid + 200, f"change_{table}", "plpgsql", schema.function_source(table))
    for table, oid in _OIDS.items()
}


class Catalog:
    def __init__(self, database):
        self._database = database

    async def load_destinations(self, connection, installation, keys, *settings):
        return {key: describe(key, tuple(self._database.foreign_keys)) for key in keys}

    async def find_changed(self, connection, installation, tables):
        return {key for key, table in tables.items() if not self.is_current([table])}

    def is_current(self, tables):
        return all(table.fingerprint == _fingerprint(table, tuple(self._database.foreign_keys)) for table in tables)


def table_with(oid):
    return next(table for table, each in _OIDS.items() if each == oid)


def function_for(table):
    return _FUNCTIONS[table].name


@cache
def describe(key, foreign_keys):
    facts = _facts(foreign_keys)
    if isinstance(key, FunctionName):
        [oid] = [routine.oid for routine in _FUNCTIONS.values() if routine.name == key.function.name]
        table = describe_function(key.function, [Overload(oid, "public", False, [oids.INT4], [None])], facts)
    else:
        table = describe_table(facts.relations[_OIDS[key.name]], facts)
    return replace(table, fingerprint=_fingerprint(table, foreign_keys))


@cache
def _fingerprint(table, foreign_keys):
    """As on a server, it changes when a foreign key appears at an end that the description rests on."""
    children, parents = table.basis.relations | table.basis.referring, table.basis.referred
    return b"%d" % sum(_OIDS[key.child] in children or _OIDS[key.parent] in parents for key in foreign_keys)


def _facts(foreign_keys):
    keys = [
        ForeignKey(_OIDS[key.child], _OIDS[key.parent], "c" if key.cascades else "a", "a", (key.column,), ("id",))
        for key in foreign_keys
    ]
    return Facts(
        Graph(Edges(foreign_keys=set(keys), triggered={_OIDS[table] for table in _TRIGGERS})),
        relations={oid: _relation(table) for table, oid in _OIDS.items()},
        routines={routine.oid: routine for routine in (_NOW, *_TRIGGERS.values(), *_FUNCTIONS.values())},
        meanings={Name(None, table): [Meaning(Name(None, table), "relation", oid)] for table, oid in _OIDS.items()},
    )


def _relation(table):
    return Relation(
        oid=_OIDS[table],
        schema="public",
        name=table,
        attributes=[_attribute(table, column) for column in schema.COLUMNS[table]],
        indexes=[
            Index(
                True,
                primary=name == "id",
                deferrable=False,
                has_expressions=False,
                equates_columns=True,
                columns=(name,),
            )
            for name in ("id", *schema.UNIQUE_COLUMNS.get(table, ()))
        ],
        may_read_versions=False,  # This keeps writes from being merged, which a row's history would show.
        triggers=[_trigger(table)] if table in _TRIGGERS else [],
    )


def _attribute(table, name):
    if name == "serial":
        sequence = _OIDS[table] + 300 if table in schema.SERVICE_MAY_DRAW else None
        return Attribute(Column(name, oids.INT4), is_identity=True, sequence=sequence)
    if name == "at":
        return Attribute(Column(name, oids.TIMESTAMPTZ), default=f"{{FUNCEXPR :funcid {_NOW.oid} :args <>}}")
    return Attribute(Column(name, oids.TIMESTAMPTZ if name == "stamp" else oids.INT4))


def _trigger(table):
    routine, stamps = _TRIGGERS[table], "stamp" in schema.COLUMNS[table]
    return Trigger(routine.name, routine.oid, ["insert", "update"] if stamps else ["insert"], is_before_row=stamps)
