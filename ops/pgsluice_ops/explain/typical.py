"""The writes that a table might get, for one that has had none lately. No I/O."""

from collections.abc import Iterator

from pgsluice.wire.shape import Shape
from pgsluice_writer.api.tables import Table


def typical_shapes(table: Table) -> Iterator[Shape]:
    """An insert leaves out the columns whose defaults draw or run something."""
    if table.overloads:
        yield Shape("call", table.name)
        return
    name, columns = table.name, [each for each in table.columns.values() if not each.generated]
    given = tuple(each.name for each in columns if not (each.is_fresh or each.default_code.calls_functions))
    yield Shape("insert", name, given)
    keyed = [index.columns for index in table.unique if index.is_plain]
    key = keyed[0] if keyed else (columns[0].name,) if columns else ()
    special = table.referenced.union(table.referencing, *(index.columns for index in table.unique)).difference(key)
    plain = tuple(each.name for each in columns if each.name not in special and each.name not in key)
    if plain:
        yield Shape("update", name, plain, key)
    for column in (each.name for each in columns if each.name in special):
        yield Shape("update", name, (column,), key)
    if keyed:
        yield Shape("upsert", name, tuple(dict.fromkeys(key + given)), key=key)
    yield Shape("delete", name, where=key)
