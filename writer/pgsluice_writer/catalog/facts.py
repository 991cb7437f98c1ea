"""The catalog's answers, as the SQL files beside this one give them. Nothing here is a conclusion. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from pgsluice.wire.names import Name
from pgsluice.wire.sql.table_names import Event
from pgsluice.wire.text_forms import FIRST_USER_OID
from pgsluice_writer.catalog.aliases import Aliases
from pgsluice_writer.catalog.graph import Graph
from pgsluice_writer.catalog.model import Check, Column

SCHEMA_NOTE = "Managed by pgsluice."
"""Marks every installation's schema, so that producers can reach none of them."""

Reaches = Mapping[str, tuple[str, ...]]
"""For functions whose code cannot be read, the tables that the configuration says they use."""


class Declared(msgspec.Struct, frozen=True):
    """What the configuration adds to the catalog."""

    reaches: Reaches = {}
    aliases: Aliases = {}
    merge_published: tuple[str, ...] = ()


class Attribute(msgspec.Struct):
    column: Column
    default: str | None = None
    """The stored tree of its default, or of its domain's."""
    is_identity: bool = False
    sequence: int | None = None
    """The one sequence that its default names, if the service may draw from it."""
    is_short_of_values: bool = False
    """That sequence is so short that a few batches which roll back could use it up."""
    may_insert: bool = True


class Index(msgspec.Struct):
    unique: bool
    primary: bool
    deferrable: bool
    has_expressions: bool
    """It has an expression among its columns, or a WHERE."""
    equates_columns: bool
    columns: tuple[str, ...]
    oid: int = 0
    name: str = ""
    built_on: tuple[str, ...] = ()
    equates_nulls: bool = False

    @property
    def is_plain(self) -> bool:
        return self.equates_columns and not self.has_expressions


class Trigger(msgspec.Struct):
    name: str
    routine: int
    events: list[Event]
    is_before_row: bool
    deferrable: bool = False
    condition: str | None = None
    """The stored tree of its WHEN clause."""
    first_argument: str = ""
    columns: list[str] = []
    """Those of its UPDATE OF."""
    transition_tables: list[str] = []


class Expression(msgspec.Struct):
    kind: Literal["check", "policy", "view", "rule", "default"]
    name: str
    tree: str


class Relation(msgspec.Struct):
    """Its indexes, triggers and expressions include those of its partitions, its heirs and the tables below a view."""

    oid: int
    schema: str
    name: str
    kind: str = "r"
    root: int = 0
    """For a partition, the table at the top. For any other, itself."""
    schema_note: str | None = None
    has_rules: bool = False
    has_active_policies: bool = False
    is_hypertable: bool = False
    """Its heirs are TimescaleDB's chunks, which behave as partitions do."""
    may_read_versions: bool = True
    """The service may select its system columns."""
    has_foreign_member: bool = False
    is_published: bool = False
    attributes: list[Attribute] = []
    member_types: list[int] = []
    indexes: list[Index] = []
    checks: list[Check] = []
    policy_columns: list[str] = []
    generated_from: list[str] = []
    """The columns that its active policies read, and those that its generated columns do."""
    partition_columns: list[str] = []
    triggers: list[Trigger] = []
    expressions: list[Expression] = []

    @property
    def checked(self) -> set[str]:
        return {name for check in self.checks for name in check.columns}


class Routine(msgspec.Struct):
    oid: int
    name: str
    language: str
    source: str = ""
    schema: str = "public"
    schema_note: str | None = None
    volatility: Literal["i", "s", "v"] = "v"
    is_trigger: bool = False
    search_path: str | None = None
    """The search path that it sets for itself. For SECURITY DEFINER, it is otherwise the session's own."""
    definer: str | None = None
    """For SECURITY DEFINER, the role that `$user` then means."""
    trees: list[str] = []
    """The stored trees of its arguments' defaults, and of a body in standard SQL."""
    calls: list[int] = []
    """For an aggregate, the functions that it is made of."""
    types: list[int] = []

    @property
    def is_compiled(self) -> bool:
        # Some of the server's own functions are written in SQL. They are judged by their names too.
        return self.oid < FIRST_USER_OID or self.language in ("c", "internal")


class Type(msgspec.Struct):
    oid: int
    name: str
    inner_types: list[int] = []
    """A domain's base type, an array's element, a range's subtype, or a composite's fields."""
    checks: list[str] = []


class Meaning(msgspec.Struct):
    """One thing that a word in a function's source may name."""

    word: Name
    kind: Literal["relation", "function", "row function", "type"]
    oid: int


class HiddenCall(msgspec.Struct):
    """A user's cast or operator whose function is not immutable. The server can call it without its being named."""

    routine: int
    types: list[int]
    operator: str | None = None


@dataclass
class Facts:
    """What has been fetched so far. A walk notes in `wanted` what it lacked, and is then made again."""

    graph: Graph
    """It is complete around each relation that has been fetched."""
    hidden_calls: list[HiddenCall] = field(default_factory=list)
    reaches: Mapping[Name, list[Name]] = field(default_factory=dict)
    relations: dict[int, Relation | None] = field(default_factory=dict)
    routines: dict[int, Routine | None] = field(default_factory=dict)
    types: dict[int, Type | None] = field(default_factory=dict)
    meanings: dict[Name, list[Meaning]] = field(default_factory=dict)
    wanted: "Wanted" = field(default_factory=lambda: Wanted())

    def relation(self, oid: int) -> Relation | None:
        if oid not in self.relations:
            self.wanted.relations.add(oid)
        return self.relations.get(oid)

    def has_plain_heirs(self, relation: Relation) -> bool:
        """Unlike partitions, tables that inherit from an ordinary one share none of its indexes."""
        return relation.kind == "r" and not relation.is_hypertable and self.graph.has_heirs(relation.oid)

    def routine(self, oid: int) -> Routine | None:
        if oid not in self.routines:
            self.wanted.routines.add(oid)
        return self.routines.get(oid)

    def type(self, oid: int) -> Type | None:
        if oid not in self.types:
            self.wanted.types.add(oid)
        return self.types.get(oid)

    def meanings_of(self, word: Name) -> list[Meaning]:
        if word not in self.meanings:
            self.wanted.words.add(word)
        return self.meanings.get(word, [])


class Wanted(msgspec.Struct):
    relations: set[int] = set()
    routines: set[int] = set()
    types: set[int] = set()
    words: set[Name] = set()

    def __len__(self) -> int:
        return len(self.relations) + len(self.routines) + len(self.types) + len(self.words)


def is_forbidden(schema: str, note: str | None) -> bool:
    return schema.startswith("pg_") or schema == "information_schema" or note == SCHEMA_NOTE
