"""What a table is, how writes to it run, and which must follow which. No I/O."""

from pgsluice_writer.catalog.aliases import Alias, Aliases, names_of_table
from pgsluice_writer.catalog.closure import Need, Packing
from pgsluice_writer.catalog.facts import Declared
from pgsluice_writer.catalog.model import MANY_PARTITIONS, Destinations, FunctionName, Key, LostUse, Table, keys_of
from pgsluice_writer.statement.binding import bind, failure_of_column, statement_for, suggest
from pgsluice_writer.statement.effects import (
    Effects,
    Families,
    Reason,
    channel_effects,
    code_conflict,
    code_writes_what_is_used,
    must_follow,
    union,
)
from pgsluice_writer.statement.held import described, why_held
from pgsluice_writer.statement.query import Bound
from pgsluice_writer.statement.statement import Statement
from pgsluice_writer.statement.ways import PACKINGS, Way, way_of
