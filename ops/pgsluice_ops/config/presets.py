"""Named sets of scaling rules, and the words for a change of settings. No I/O."""

from msgspec.structs import replace

from pgsluice_coordinator.settings import Bounds, Settings
from pgsluice_writer.api.tables import Alias

CUSTOM, FLUSH = "custom", "emergency-flush"
_BOUNDS = {"normal": (Bounds(1, 8), Bounds(1, 4)), "high-scale": (Bounds(4, 32), Bounds(2, 8))}
PRESETS = (*_BOUNDS, FLUSH)


def with_preset(settings: Settings, preset: str) -> Settings:
    if preset == FLUSH:
        row, bulk = (Bounds(lane.max, lane.max) for lane in (settings.row, settings.bulk))
    else:
        row, bulk = _BOUNDS[preset]
    return replace(settings, preset=preset, row=row, bulk=bulk, wait_for_partial_batches=preset != FLUSH)


def relabelled(settings: Settings) -> Settings:
    """Name the preset that the values amount to, or else call them custom."""
    for preset in PRESETS:
        if (candidate := replace(settings, preset=preset)) == with_preset(settings, preset):
            return candidate
    return replace(settings, preset=CUSTOM)


def with_pauses_of(settings: Settings, other: Settings) -> Settings:
    """Only `pause` and `resume` change what is paused: an old version or file must not restart writes."""
    return replace(settings, paused=other.paused, paused_all=other.paused_all)


def described(settings: Settings) -> dict[str, str]:
    return {
        "preset": settings.preset,
        "row.min": str(settings.row.min),
        "row.max": str(settings.row.max),
        "bulk.min": str(settings.bulk.min),
        "bulk.max": str(settings.bulk.max),
        "wait_for_partial_batches": str(settings.wait_for_partial_batches).lower(),
        "queue_bytes": str(settings.queue_bytes or "automatic"),
        "paused": ", ".join(settings.paused) or "(none)",
        "paused_all": str(settings.paused_all).lower(),
        "reaches": "; ".join(f"{name}: {', '.join(tables)}" for name, tables in settings.reaches.items()) or "(none)",
        "aliases": "; ".join(f"{name}: {', '.join(alias_words(each))}" for name, each in settings.aliases.items())
        or "(none)",
        "merge_published": ", ".join(settings.merge_published) or "(none)",
    }


def alias_words(alias: Alias) -> list[str]:
    renamed = [f"{old} is now {new}" for old, new in alias.columns.items()]
    table = [f"the table is now {alias.table}"] if alias.table else []
    return table + renamed + [f"{column} is dropped" for column in alias.dropped]


def differences(before: Settings, after: Settings) -> list[str]:
    old = described(before)
    return [f"{key}: {old[key]} -> {value}" for key, value in described(after).items() if value != old[key]]
