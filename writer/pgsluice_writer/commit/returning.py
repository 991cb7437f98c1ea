"""Takes in the values that writes return, within a bound on memory. No I/O."""

from collections.abc import Sequence

from pgsluice.wire.returned import MAX_RETURNED_BYTES, ReturnedColumn, ReturnedRows
from pgsluice_writer.decode.runs import Returned
from pgsluice_writer.errors import Cause, Setback
from pgsluice_writer.forms.command import Rows
from pgsluice_writer.forms.returned import for_receipt, returned_value
from pgsluice_writer.statement.statement import Statement, remembered

# A batch holds several copies of its receipts' values until the queue has them. One write alone never reaches this.
MAX_BATCH_RETURNED_BYTES = 16 * MAX_RETURNED_BYTES


class Allowance:
    """For one batch. Nothing tells beforehand how much its writes will return."""

    def __init__(self) -> None:
        self.used_bytes = 0

    def use(self, size: int) -> None:
        self.used_bytes += size
        if self.used_bytes > MAX_BATCH_RETURNED_BYTES:
            raise Setback(Cause.RESOURCES, "the batch returned more than a worker may hold", may_be_size=True)


class ReturnedByReceipt(dict[tuple[str, int], list[ReturnedRows] | None]):
    """By producer, and by the number at which a write or a transaction starts. None stands for too much."""

    def __init__(self, allowance: Allowance | None = None) -> None:
        self._allowance = allowance
        self._sizes: dict[tuple[str, int], int] = {}

    def take(self, statement: Statement, types: Sequence[int], returned: Returned, rows: Rows) -> None:
        """Each row has the values for later writes, and then those for the receipt."""
        receipt = returned.receipt
        pairs = zip(returned.columns, rows[0] if len(rows) == 1 else [], strict=False)
        returned.values = {
            name: returned_value(column, data)
            for name, data in pairs
            if (column := statement.column_returned(name, types))
        }
        if not (statement.shape.returning and rows) or (kept := self.setdefault(receipt, [])) is None:
            return
        own = [row[len(returned.columns) :] for row in rows]
        size = sum(1 + len(data or b"") for row in own for data in row)
        self._sizes[receipt] = self._sizes.get(receipt, 0) + size
        if self._sizes[receipt] > MAX_RETURNED_BYTES:
            self[receipt] = None
            return
        kept.append(ReturnedRows(_described(statement, tuple(types)), own))
        if self._allowance:
            self._allowance.use(size)


@remembered
def _described(statement: Statement, types: tuple[int, ...]) -> tuple[ReturnedColumn, ...]:
    return tuple(map(for_receipt, statement.columns_for_receipt(types)))
