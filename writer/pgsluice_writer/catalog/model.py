"""A table or a function, as far as batching must know it. No I/O."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import msgspec

from pgsluice.wire.names import Name, StreamName
from pgsluice.wire.shape import Shape
from pgsluice_writer.catalog.closure import NO_CODE, Closure
from pgsluice_writer.catalog.fingerprint import Basis, Fingerprint
from pgsluice_writer.catalog.trees import Tree

Family = Hashable
"""Stands for a table together with its partitions, parents and heirs."""
# Each partition that a transaction writes takes a few of the server's locks, which all sessions share. Once they run
# out, the application's statements fail too. So beyond this many, a table's batches have their locks counted.
MANY_PARTITIONS = 32
Verb = Literal["insert", "upsert", "update", "delete", "call"]


class Column(msgspec.Struct, frozen=True):
    name: str
    type: int
    """The OID of its type, below any domains."""
    array_type: int = 0
    """The OID of an array of `type`. It is 0 where `unnest` cannot carry the type: arrays, composites and box."""
    number: int = 0
    is_domain: bool = False
    domain_array_type: int = 0
    """If the column is of a domain, the OID of an array of that domain."""
    element_type: int = 0
    """If the column is an array, the OID of its elements' type."""
    type_sql: str = ""
    """The name of `type`, with no length or precision."""
    stored_as_sql: str = ""
    """The type to cast a value to, to round it as storing it would."""
    modifier: int = -1
    """The length or precision, as the server encodes it."""
    may_hold_time: bool = False
    """In its text form, the word "now" may stand for the transaction's time."""
    is_enum: bool = False
    has_binary_form: bool = False
    """Its values can travel as they are stored. It is false for types whose text is all there is to them."""
    deterministic: bool = True
    """Its collation tells all different strings apart."""
    not_null: bool = False
    generated: bool = False
    always_identity: bool = False
    indexed: bool = False
    has_default: bool = False
    default_code: Closure = NO_CODE
    is_fresh: bool = False
    """Its default never repeats, like a sequence or a random UUID."""
    sequence: int = 0
    """If its default is just the next value of a sequence, and the service may draw that itself, the sequence's OID."""
    is_short_of_values: bool = False
    """Its sequence is so short that a few batches which roll back could use it up."""
    supplied_time: Literal["now", "utc"] | None = None
    """Set if its default is just the transaction's time, as an instant or in UTC, and the service may supply it."""

    @property
    def is_hstore(self) -> bool:
        """An extension's type has no fixed OID."""
        return self.type_sql.rpartition(".")[2] == "hstore"


class ConflictTarget(msgspec.Struct, frozen=True):
    """A unique index, as an upsert sees it."""

    oid: int
    name: str
    built_on: tuple[str, ...]
    """The columns that are its key, or that its expressions read. Those of its WHERE are not among them."""
    needs_definition: bool
    """It is partial or has expressions, so ON CONFLICT must spell it out."""
    equates_columns: bool
    """Two rows can conflict only if they are equal in `built_on`."""


class UniqueIndex(msgspec.Struct, frozen=True):
    """A unique index, or an exclusion constraint."""

    columns: tuple[str, ...]
    """For an index that is not plain, these are all the columns that can move a row into or out of it."""
    is_plain: bool = True
    """Two rows conflict exactly if they are equal in `columns`."""
    primary: bool = False
    deferrable: bool = False
    target: ConflictTarget | None = None
    """None if no upsert of this table can use it."""
    name: str = ""
    equates_nulls: bool = False


class Check(msgspec.Struct, frozen=True):
    oid: int
    columns: tuple[str, ...]
    is_plain: bool
    """It holds for the whole table, and reads only those columns, each by its name."""


class Parent(NamedTuple):
    """A foreign key, as its child sees it. The two tuples are in the same order."""

    family: Family
    oid: int
    columns: tuple[str, ...]
    referenced: tuple[str, ...]


class Overload(msgspec.Struct, frozen=True):
    """One of the functions that a call's name may mean."""

    oid: int
    schema: str
    is_procedure: bool
    types: list[int]
    names: list[str | None]
    schema_note: str | None = None


Use = tuple[str, str]
"""A privilege, and the column that it is used on, or "" for the table itself. "sequence" counts as a privilege."""


class LostUse(msgspec.Struct, frozen=True):
    """Something that an earlier write used, and that the service no longer has."""

    privilege: str
    column: str = ""
    is_missing: bool = False
    """The column itself has gone."""
    renamed_to: str | None = None
    grant_sql: str | None = None


@dataclass(frozen=True, eq=False)
class Table:
    """A destination. A function or a tree is described as a table with no columns, whose code is all that it does."""

    name: Name
    """If it exists, this includes its schema."""
    exists: bool = True
    oid: int = 0
    root: int = 0
    """For a partition, the OID of the table at the top. For any other, its own."""
    families: frozenset[Family] = frozenset()
    """Its own family. For a view, these are the families of the tables below it too."""
    ancestors: frozenset[Family] = frozenset()
    descendants: frozenset[Family] = frozenset()
    """The tables that it refers to by foreign keys, and those that refer to it, directly or through others."""
    parents: tuple[Parent, ...] = ()
    swept: frozenset[Family] = frozenset()
    """The descendants whose rows a cascade from it may change."""
    needed_by_cascades: frozenset[Family] = frozenset()
    """The other parents of children whose keys a cascade from it may rewrite."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    unique: tuple[UniqueIndex, ...] = ()
    """The primary key comes first."""
    referencing: frozenset[str] = frozenset()
    referenced: frozenset[str] = frozenset()
    """Its columns that are in foreign keys, and those that other tables' foreign keys point to."""
    constrained: frozenset[str] = frozenset()
    """Columns whose values a constraint, a domain, the partitioning or a generated column looks at."""
    watched: frozenset[str] = frozenset()
    """Columns whose values can matter to more than the row's own checks, even if they are soon overwritten."""
    watched_when_proposed: frozenset[str] = frozenset()
    """The same for a row that an upsert proposes, and does not insert."""
    checks: tuple[Check, ...] = ()
    computed: Mapping[Verb, frozenset[str]] = field(default_factory=dict)
    """For an insert and an update, the columns that are generated, or that triggers may set."""
    partition_columns: frozenset[str] = frozenset()
    partitions: int = 0
    is_hypertable: bool = False
    has_rules: bool = False
    """A view has one too."""
    has_policies: bool = False
    passes_writes_on: bool = False
    """It has rules or heirs, so its writes may change rows that belong to another table."""
    is_indirect: bool = False
    """It is a view or a foreign table, or has rules or heirs, so a key does not say which rows change."""
    has_versions: bool = False
    """The service can read its rows' `xmin`."""
    code: Mapping[Verb, Closure] = field(default_factory=dict)
    """What an insert, an update and a delete run, apart from defaults and cascades. A function has only a call."""
    cascade_code: Closure = field(default_factory=Closure)
    """What other tables run when a key is removed from this one."""
    read_code: Closure = field(default_factory=Closure)
    """What reading it runs and reads."""
    deletes_commute: bool = True
    """Deleting two rows in one statement is the same as deleting them in turn."""
    needs_every_version: bool = False
    """A publication has it, and the configuration does not let its writes be merged."""
    overloads: tuple[Overload, ...] = ()
    """For a function, those of its name that producers may call."""
    must_qualify: bool = False
    """For a function, a system function has the same name, and the server might choose that."""
    forbidden: bool = False
    """It belongs to PostgreSQL or to pgsluice."""
    refusal: str | None = None
    """For a statement's tree, what it uses that producers may not."""
    names: tuple[Name, ...] = ()
    """If it has an alias, every name that it goes by, from the oldest."""
    column_aliases: Mapping[str, str | None] = field(default_factory=dict)
    """For each missing column that has an alias, the column that takes its place, or None if it is left out."""
    renamed_to: Name | None = None
    """For a missing table that was written before, the name that it has now."""
    lost_uses: tuple[LostUse, ...] = ()
    uses_on_record: frozenset[Use] = frozenset()
    is_awaiting: bool = False
    """A failed write would have created a row in it. `ledger.followers` says what that means."""
    definitions: Mapping[int, str] = field(default_factory=dict)
    """By OID, the SQL of its checks, and of the conflict targets that need it. `commit.definitions` fetches them."""
    edition: object = field(default_factory=object)
    """It is new each time that the table is looked up. A batch's copy, with `definitions`, has the same."""
    similar: str | None = None
    """For a missing table, one that may have been meant."""
    basis: Basis = field(default_factory=Basis)
    fingerprint: Fingerprint = frozenset()
    """From it the database can tell whether all of this still holds."""

    @cached_property
    def all_code(self) -> Closure:
        defaults = [column.default_code for column in self.columns.values()]
        return Closure.union([*self.code.values(), self.cascade_code, *defaults])

    @property
    def first_name(self) -> Name:
        """It stays the same when the table is renamed under an alias."""
        return Name(self.names[0].schema or self.name.schema, self.names[0].name) if self.names else self.name

    @property
    def primary_key(self) -> tuple[str, ...]:
        return next((index.columns for index in self.unique if index.primary), ())


class FunctionName(NamedTuple):
    """It is never equal to a `Name`, since a function and a table may be spelled alike."""

    function: Name


Key = Name | FunctionName | Tree | Shape
"""The last two are a statement's: what its tree reaches, and the statement once it has been parsed."""
Destinations = Mapping[Key, Table]


def key_of(shape: Shape) -> Key:
    return FunctionName(shape.table) if shape.operation == "call" else shape.table


def keys_of(stream: StreamName) -> list[Key]:
    own: list[Key] = [FunctionName(name) if stream.kind == "call" else name for name in stream.names]
    return [*own, *stream.reads, *map(FunctionName, stream.calls)]


def keys_of_shape(shape: Shape) -> list[Key]:
    return [key_of(shape), *(FunctionName(name) if use == "call" else name for use, name in shape.mentions)]
