"""Asks before a change of the configuration takes an alias away, since the writes that need it are then held."""

from pgsluice_coordinator.settings import Settings
from pgsluice_ops.config.presets import alias_words
from pgsluice_ops.terminal import confirm
from pgsluice_writer.api.tables import Alias, Aliases


def aliases_lost(before: Settings, after: Settings) -> Aliases:
    lost = {}
    for name, alias in before.aliases.items():
        kept = after.aliases.get(name, Alias())
        columns = {old: new for old, new in alias.columns.items() if kept.columns.get(old) != new}
        dropped = tuple(column for column in alias.dropped if column not in kept.dropped)
        lost[name] = Alias(None if kept.table == alias.table else alias.table, columns, dropped)
    return {name: alias for name, alias in lost.items() if alias != Alias()}


def confirm_loss_of(aliases: Aliases) -> None:
    if aliases:
        listed = "; ".join(f"{name}: {', '.join(alias_words(alias))}" for name, alias in aliases.items())
        confirm(f"This removes an alias ({listed}), and any write that needs it will be held. Go ahead?")
