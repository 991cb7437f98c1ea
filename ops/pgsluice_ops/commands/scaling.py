"""`pgsluice bounds` and `pgsluice preset`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from pgsluice_ops.commands.options import Reason, on_target
from pgsluice_ops.errors import CommandError
from pgsluice_ops.terminal import say

if TYPE_CHECKING:
    from pgsluice_ops.target import Target


class LaneChoice(StrEnum):
    ROW = "row"
    BULK = "bulk"


class PresetChoice(StrEnum):
    NORMAL = "normal"
    HIGH_SCALE = "high-scale"
    EMERGENCY_FLUSH = "emergency-flush"


@on_target
async def bounds(
    target: "Target",
    lane: Annotated[LaneChoice, typer.Option(help="Which lane.")] = LaneChoice.ROW,
    least: Annotated[int | None, typer.Option("--min", metavar="N", help="The fewest workers.")] = None,
    most: Annotated[int | None, typer.Option("--max", metavar="N", help="The most workers.")] = None,
    reason: Reason = None,
) -> None:
    """Show or set how many workers a lane may have."""
    from msgspec.structs import replace

    from pgsluice_coordinator.settings import Bounds, Settings
    from pgsluice_ops.config.change import apply, read_settings
    from pgsluice_ops.config.presets import relabelled

    def change(settings: Settings) -> Settings:
        old = getattr(settings, lane)
        new = Bounds(old.min if least is None else least, old.max if most is None else most)
        if new.min > new.max:
            fix = "lower --min, or raise --max" if new.max > 0 else "to stop writes, use `pgsluice pause`"
            raise CommandError(f"the {lane} lane's min ({new.min}) would be above its max ({new.max}): {fix}")
        return relabelled(replace(settings, **{lane.value: new}))

    if least is None and most is None:
        present = getattr((await read_settings(target))[1], lane)
        say(f"The {lane} lane has {present.min} to {present.max} workers.")
    else:
        await apply(target, change, f"bounds --lane {lane}", reason)


@on_target
async def preset(
    target: "Target",
    choice: Annotated[PresetChoice, typer.Argument(metavar="PRESET", help="normal, high-scale or emergency-flush.")],
    reason: Reason = None,
) -> None:
    """Apply a set of scaling rules, and print what changed.

    normal: 1 to 8 row workers, and 1 to 4 bulk workers.

    high-scale: 4 to 32 row workers, and 2 to 8 bulk workers.

    emergency-flush: every worker that the present bounds allow, and no waiting for partial batches.
    """
    from pgsluice_ops.config.change import apply
    from pgsluice_ops.config.presets import with_preset

    await apply(target, lambda settings: with_preset(settings, choice.value), f"preset {choice}", reason)
