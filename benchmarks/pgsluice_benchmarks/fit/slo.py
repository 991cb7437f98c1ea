"""What the user needs, from a TOML file and from flags."""

import difflib
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from pgsluice_benchmarks.errors import BadInput


@dataclass(frozen=True)
class Slo:
    writes_per_second: float | None = None
    p99_ms: float | None = None
    headroom_percent: float | None = None
    query_slowdown_percent: float | None = None

    @property
    def peak_writes_per_second(self) -> float | None:
        if self.writes_per_second is None or not self.headroom_percent:
            return None
        return self.writes_per_second * (1 + self.headroom_percent / 100)


KEYS = [field.name for field in fields(Slo)]
MAY_BE_ZERO = {"headroom_percent", "query_slowdown_percent"}


def read_slo(path: Path | None, flags: Mapping[str, float | None]) -> Slo:
    """A flag overrides the file."""
    from_file = {key: _checked(key, value, f"{path}: {key}") for key, value in _read(path).items()}
    from_flags = {
        key: _checked(key, value, f"--{key.replace('_', '-')}") for key, value in flags.items() if value is not None
    }
    return Slo(**from_file | from_flags)


def _read(path: Path | None) -> dict[str, object]:
    if path is None:
        return {}
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8, as TOML must be: save it again with that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not TOML: {error}. Write lines such as `p99_ms = 100`") from None
    for key in table:
        if key not in KEYS:
            close = difflib.get_close_matches(key.lower(), KEYS, n=1)
            hint = f'did you mean "{close[0]}"?' if close else f"the keys are {', '.join(KEYS)}, at the top level"
            raise BadInput(f"{path} has the unknown key {key!r}: {hint}")
    return table


def _checked(key: str, value: object, source: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise BadInput(f"{source} must be a number, with no quotes or unit, not {value!r}")
    if value < 0 or (value == 0 and key not in MAY_BE_ZERO):
        raise BadInput(f"{source} must be {'0 or more' if key in MAY_BE_ZERO else 'above 0'}, not {value:g}")
    return value
