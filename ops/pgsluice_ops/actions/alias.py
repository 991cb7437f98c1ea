"""Declares and removes aliases."""

from collections.abc import Sequence

from msgspec.structs import replace

from pgsluice.wire.names import Name, parse_destination
from pgsluice_coordinator.aliases_needed import aliases_needed
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.history import change_settings
from pgsluice_coordinator.settings import Settings
from pgsluice_ops.config.change import announce
from pgsluice_ops.config.lost_aliases import aliases_lost, confirm_loss_of
from pgsluice_ops.config.presets import alias_words
from pgsluice_ops.errors import CommandError
from pgsluice_ops.target import Connection, Target
from pgsluice_ops.terminal import warn
from pgsluice_ops.text import pairs_of
from pgsluice_writer.api.records import load_for_tool
from pgsluice_writer.api.tables import Alias, Declared, failure_of_column, names_of_table, suggest

_IN_SOME_SCHEMA = "select 1 from pg_class where relname = any(%s::name[]) and relkind in ('r', 'p', 'f', 'v') limit 1"


def parse_alias(table: str | None, columns: Sequence[str], drops: Sequence[str]) -> Alias:
    new_name = None if table is None else str(parse_destination(table))
    return Alias(new_name, pairs_of(columns, "--column OLD=NEW"), tuple(sorted(set(drops))))


async def change_alias(target: Target, name: Name, given: Alias, remove: bool, yes: bool, reason: str | None) -> None:
    if given == Alias() and not remove:
        raise CommandError("say what changes: --column OLD=NEW, --drop COLUMN or --table NEW")

    def change(settings: Settings) -> Settings:
        before = settings.aliases.get(str(name), Alias())
        after = _without(before, given) if remove else _with(before, given)
        aliases = {text: each for text, each in (settings.aliases | {str(name): after}).items() if each != Alias()}
        return replace(settings, aliases=aliases)

    async with target.changing() as connection:
        settings = await target.settings(connection)
        if remove and str(name) not in settings.aliases:
            raise CommandError(f"{name} has no alias: `pgsluice config show` lists them")
        if remove and not yes and await _has_been_needed(target, connection, name, settings):
            confirm_loss_of(aliases_lost(settings, change(settings)))
        if not remove:
            (proposed := change(settings)).check()
            await _check_names(target, connection, name, given, proposed)
        action = f"alias {name}{' --remove' if remove else ''}: {', '.join(alias_words(given)) or 'all'}"
        await announce(target, connection, *await change_settings(connection, target.name, change, action, reason))


def _with(before: Alias, added: Alias) -> Alias:
    columns = {old: new for old, new in before.columns.items() if old not in added.dropped} | added.columns
    dropped = {*before.dropped, *added.dropped}.difference(added.columns)
    return Alias(added.table or before.table, columns, tuple(sorted(dropped)))


def _without(before: Alias, removed: Alias) -> Alias:
    if removed == Alias():
        return Alias()
    columns = {old: new for old, new in before.columns.items() if old not in removed.columns}
    dropped = tuple(column for column in before.dropped if column not in removed.dropped)
    return Alias(None if removed.table else before.table, columns, dropped)


async def _has_been_needed(target: Target, connection: Connection, name: Name, settings: Settings) -> bool:
    """Whether a write has used one of the table's aliases, or the migration is done, so that a queued one may."""
    names, alias = names_of_table(name, settings.aliases), settings.aliases[str(name)]
    if any(table.may_be(each) for table, *_ in await aliases_needed(Database(target, connection)) for each in names):
        return True
    table = (await load_for_tool(connection, [name], Declared()))[name]
    return not table.exists or not table.columns.keys() >= {*alias.columns, *alias.dropped}


async def _check_names(target: Target, connection: Connection, name: Name, given: Alias, proposed: Settings) -> None:
    """Before the migration the old name is there, and after it the new one. With neither, it is a slip."""
    table = (await load_for_tool(connection, [name], proposed.of_catalog))[name]
    if not table.exists:
        # A name with no schema may be meant for schemas that are not on the search path.
        if name.schema or not await target.fetch(
            connection, _IN_SOME_SCHEMA, [each.name for each in (name, *table.names)]
        ):
            raise CommandError(f'there is no table "{name}"{suggest(table.similar)}')
        return
    for old, new in given.columns.items():
        if old not in table.columns and old not in table.column_aliases:
            raise CommandError(f'{failure_of_column(name, table, new).message}, and none "{old}"')
        if old in table.columns and new in table.columns:
            warn(f'{name} has both "{old}" and "{new}", so the alias does nothing until one of them has gone')
