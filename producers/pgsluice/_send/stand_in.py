"""What `order["id"]` gives inside a transaction."""

from typing import NoReturn

from pgsluice.errors import InvalidWrite
from pgsluice.wire.values import Reference


class StandIn:
    """A value that the database has yet to generate. It can only be a whole value of a later write."""

    __slots__ = ("_reference", "_transaction")

    def __init__(self, transaction: object, reference: Reference) -> None:
        self._transaction, self._reference = transaction, reference

    def _within(self, transaction: object) -> Reference:
        if transaction is not self._transaction:
            self._refuse()
        return self._reference

    def _refuse(self, *_: object) -> NoReturn:
        raise InvalidWrite(
            f"{self._reference.column!r} is not known until the transaction commits: "
            "pass it, unchanged, as a value of a later write in the same transaction"
        )

    __str__ = __repr__ = __format__ = __bool__ = __int__ = __index__ = __float__ = __hash__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
