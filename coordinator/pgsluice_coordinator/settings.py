"""What operators can set. A batch size is not among it. No I/O."""

import msgspec

from pgsluice.errors import InvalidSetting, InvalidWrite
from pgsluice.wire.names import Lane, check_identifier, parse_destination
from pgsluice_writer.api.tables import Alias, Declared

# Far beyond what one database gains from, and what one process can feed.
MAX_WORKERS = 256
MIN_QUEUE_BYTES = 1 << 20


class Bounds(msgspec.Struct, frozen=True):
    min: int
    max: int


class Settings(msgspec.Struct, frozen=True):
    preset: str = "normal"
    row: Bounds = Bounds(1, 8)
    bulk: Bounds = Bounds(1, 4)
    wait_for_partial_batches: bool = True
    queue_bytes: int | None = None
    """None for the queue's own default."""
    paused: tuple[str, ...] = ()
    paused_all: bool = False
    reaches: dict[str, tuple[str, ...]] = {}
    """For functions whose code cannot be read, the tables that they use. Any other such function may use them all."""
    aliases: dict[str, Alias] = {}
    merge_published: tuple[str, ...] = ()
    """Tables in a publication whose subscribers do not need every version of a row."""

    def bounds(self, lane: Lane) -> Bounds:
        return self.row if lane == "row" else self.bulk

    @property
    def of_catalog(self) -> Declared:
        """The settings that tables' descriptions depend on."""
        return Declared(self.reaches, self.aliases, self.merge_published)

    def check(self) -> None:
        for lane, bounds in [("row", self.row), ("bulk", self.bulk)]:
            if bounds.min < 1:
                raise InvalidSetting(f"the {lane} lane needs at least 1 worker; to stop writes, use `pgsluice pause`")
            if bounds.min > bounds.max:
                raise InvalidSetting(f"the {lane} lane's min ({bounds.min}) is above its max ({bounds.max})")
            if bounds.max > MAX_WORKERS:
                raise InvalidSetting(f"the {lane} lane's max ({bounds.max}) is above the limit of {MAX_WORKERS}")
        if self.queue_bytes is not None and not MIN_QUEUE_BYTES <= self.queue_bytes < 1 << 50:
            raise InvalidSetting(f"queue_bytes must be at least {MIN_QUEUE_BYTES}, and below a petabyte")
        reached = [name for function, tables in self.reaches.items() for name in (function, *tables)]
        aliased = [*self.aliases, *(alias.table for alias in self.aliases.values() if alias.table is not None)]
        columns = [
            name for each in self.aliases.values() for name in (*each.columns, *each.columns.values(), *each.dropped)
        ]
        named = {"paused": self.paused, "reaches": reached, "aliases": aliased, "merge_published": self.merge_published}
        for setting, names in named.items():
            try:
                list(map(parse_destination, names))
                for column in columns if setting == "aliases" else ():
                    check_identifier(column, "the column")
            except InvalidWrite as error:
                raise InvalidSetting(f"{setting}: {error}") from None
        for table, alias in self.aliases.items():
            if alias.table == table or any(old == new for old, new in alias.columns.items()):
                raise InvalidSetting(f"aliases: {table} has a name that stands for itself: give the old and the new")
