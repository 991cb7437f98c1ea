"""Keeps the number of label values bounded, whatever producers send. No I/O."""

from pgsluice_ops.text import printable

OTHER = "(other)"


class BoundedLabel:
    """The first `most` values that are admitted keep their names, for the life of the process."""

    def __init__(self, most: int) -> None:
        self._most, self._labels = most, dict[str, str]()

    def admit(self, value: str) -> str:
        if value not in self._labels and len(self._labels) < self._most:
            self._labels[value] = printable(value)
        return self.get(value)

    def get(self, value: str) -> str:
        return self._labels.get(value, OTHER)
