"""Reads the configuration, or stores a change and tells the operator what it was."""

from collections.abc import Callable

from pgsluice_coordinator.history import change_settings, current_settings
from pgsluice_coordinator.settings import Settings
from pgsluice_ops.config.lost_aliases import aliases_lost, confirm_loss_of
from pgsluice_ops.config.presets import differences
from pgsluice_ops.headroom import headroom
from pgsluice_ops.target import Connection, Target
from pgsluice_ops.terminal import say, warn


async def read_settings(target: Target) -> tuple[int, Settings]:
    async with target.reading() as (connection, installed):
        return await current_settings(connection, target.name) if installed else (0, Settings())


async def apply(
    target: Target, change: Callable[[Settings], Settings], action: str, reason: str | None, yes: bool = False
) -> None:
    async with target.changing() as connection:
        if not yes:
            confirm_loss_of(aliases_lost(present := await target.settings(connection), change(present)))
        await announce(target, connection, *await change_settings(connection, target.name, change, action, reason))


async def announce(target: Target, connection: Connection, version: int, before: Settings, after: Settings) -> None:
    if before == after:
        say(f"Nothing changed: version {version} already has these settings.")
    else:
        say(f"Saved as version {version}:", *(f"  {line}" for line in differences(before, after)))
    if shortage := (await headroom(target, connection, after, installed=True)).shortage:
        warn(shortage)
