"""What the server has said of one query, for one set of its parameters' types.

psycopg binds 1 as a smallint, 100000 as an integer, and a str or None with no type at all. Each such *signature* may
choose other operators and functions, so each is parsed. A parameter that is only stored chooses nothing, and is left
out, or an insert with twenty optional columns would have a million signatures.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pgsluice_writer.catalog.closure import Closure
from pgsluice_writer.catalog.fingerprint import Fingerprint
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.query.clauses import Clauses, clauses_of
from pgsluice_writer.query.outline import Outline

Signature = tuple[int, ...]


def signature_of(types: Sequence[int], free: Collection[int]) -> Signature:
    return tuple([0 if at in free else oid for at, oid in enumerate(types)])


@dataclass(frozen=True, eq=False)
class Parse:
    text: str
    """The producer's own, apart from `renamed` and `cast_to_text`."""
    parameters: tuple[Column, ...]
    """Each has the type that the server gave it."""
    returned: tuple[Column, ...]
    outline: Outline
    code: Closure
    """That of `outline.rest`."""
    fingerprint: Fingerprint
    canonical: str = ""
    why_opaque: str = ""
    """If it has no canonical text, why not. It then has no row key, and its own text is all that can be run."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    cast_to_text: frozenset[int] = frozenset()
    """The parameters that stand for constants whose type nothing around them decides, as in `concat('a', name)`."""

    @cached_property
    def clauses(self) -> Clauses | None:
        return clauses_of(self.canonical) if self.canonical and self.outline.verb != "merge" else None
