"""What is kept for the receipts of writes that asked for values. No I/O."""

from collections.abc import Iterable, Mapping, Sequence

from pgsluice.wire.returned import ReturnedRows, ReturnedValues, pack_returned
from pgsluice_writer.batch import Part
from pgsluice_writer.ledger.failures import FailedWrite

ReceiptValues = list[tuple[str, ReturnedValues]]
"""Each comes with its producer."""


def values_for_receipts(
    parts: Iterable[Part],
    failures: Sequence[FailedWrite],
    returned: Mapping[tuple[str, int], list[ReturnedRows] | None],
) -> ReceiptValues:
    """A write that did not run gets no rows, which its receipt can tell from rows that are no longer kept."""
    if not (asking := [part for part in parts if part.message.content.returns and part.rows]):
        return []
    failed = {(part.message.producer, part.numbers[0]) for part, *_ in failures}
    receipts = [(part.message.producer, number) for part in asking for number in _first_numbers(part)]
    return [
        (producer, ReturnedValues(number, pack_returned(returned.get((producer, number), []))))
        for producer, number in receipts
        if (producer, number) not in failed
    ]


def _first_numbers(part: Part) -> range:
    first, last = part.numbers
    return range(first, (first if part.message.content.is_indivisible else last) + 1)
