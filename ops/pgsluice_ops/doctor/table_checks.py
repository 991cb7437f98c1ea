"""Whether the service's role can write the tables that it is given, and writes them quickly."""

from pgsluice.wire.names import Name
from pgsluice_ops.doctor.finding import Finding
from pgsluice_ops.explain.typical import typical_shapes
from pgsluice_ops.target import Connection, Target
from pgsluice_ops.text import listed
from pgsluice_writer.api.tables import PACKINGS, LostUse, Need, Packing, Table, bind, described

# A table is busy if the server has counted this many changes to it. Only the busiest are looked at closely.
BUSY_ROWS, MAX_EXAMINED = 1000, 50

_AS_THE_SERVICE = "select set_config(key, value, true) from {schema}.installation, jsonb_each_text(session)"
_IS_SUPERUSER = "select rolname::text from pg_roles where rolname = current_user and rolsuper"
_LOST = """
    select schema, name, lost.* from (select distinct schema, name from {schema}.written) written,
    {schema}.lost_uses(schema, array[name], {schema}.find_relation(schema, name)) lost order by 1, 2"""
_BUSY = f"""
    select schema, name, array_agg(privilege) from {{schema}}.written w,
    lateral (select sum(n_tup_ins + n_tup_upd + n_tup_del) from pg_stat_all_tables
             where relid in (select w.relation union select relid from pg_partition_tree(w.relation))) counted(changes)
    where changes >= {BUSY_ROWS} group by 1, 2 order by max(changes) desc limit {MAX_EXAMINED}"""
# A policy that reads a setting, or calls a function of the user's, may show other rows to each write.
_UNDER_POLICIES = f"""
    select c.oid::regclass::text, pg_relation_size(c.oid) > 0 and has_table_privilege(c.oid, 'select'),
        count(p.oid), coalesce(bool_or(polqual::text ~ ':funcid (2077|3294|[0-9]{{5,}}) '), false)
    from pg_class c left join pg_policy p on polrelid = c.oid and polpermissive
        and exists(select from unnest(polroles) role where role = 0 or pg_has_role(role, 'usage'))
    where relrowsecurity and row_security_active(c.oid) and has_any_column_privilege(c.oid, 'insert, update')
    group by c.oid order by 3, 1 limit {MAX_EXAMINED}"""


async def check_tables(target: Target, connection: Connection, is_installed: bool) -> list[Finding]:
    """`is_installed` says that the service's own tables are there."""
    async with connection.transaction():
        if is_installed:
            await target.fetch(connection, _AS_THE_SERVICE)
        findings = [*await _check_role(target, connection), *await _check_policies(target, connection)]
        lost = await target.fetch(connection, _LOST) if is_installed else []
    if is_installed:
        findings += await _check_grants(target, connection, [(Name(*row[:2]), LostUse(*row[2:])) for row in lost])
        findings += await _check_speed(target, connection)
    return findings


async def _check_role(target: Target, connection: Connection) -> list[Finding]:
    fix = "give the service a role that has only the grants which its writes need"
    return [
        Finding("role", "warning", f"{role} is a superuser, so any producer can write anything: {fix}")
        for (role,) in await target.fetch(connection, _IS_SUPERUSER)
    ]


async def _check_policies(target: Target, connection: Connection) -> list[Finding]:
    hidden = []
    for table, has_rows, policies, may_vary in await target.fetch(connection, _UNDER_POLICIES):
        if not policies or (has_rows and not may_vary and not await _shows_a_row(connection, table)):
            hidden.append(table)
    text = "row-level security hides every row from the service, so its updates and deletes would match nothing"
    return [Finding("policies", "problem", f"{listed(hidden)}: {text}; add a policy for its role")] if hidden else []


async def _shows_a_row(connection: Connection, table: str) -> bool:
    """The server has quoted the name."""
    return bool((await connection.execute(f"select from {table} limit 1".encode())).rowcount)


async def _check_grants(target: Target, connection: Connection, lost: list[tuple[Name, LostUse]]) -> list[Finding]:
    tables = await target.tables_as_the_service(connection, {name for name, _ in lost})
    findings: dict[tuple[Name, str], Finding] = {}
    for name, use in lost:
        table = tables[name]
        is_gone = use.is_missing or not table.exists
        if (table.exists and table.name != name) or use.column in table.column_aliases:
            continue  # An alias has made it good.
        finding = Finding("tables", "warning", "") if is_gone else Finding("grants", "problem", "")
        finding.text = described(use, table, str(name))
        findings.setdefault((name, use.column if use.is_missing else ""), finding)
    enough = Finding("grants", "ok", "enough for each table written so far")
    return list(findings.values())[:MAX_EXAMINED] or [enough]


async def _check_speed(target: Target, connection: Connection) -> list[Finding]:
    busy = {Name(schema, name): used for schema, name, used in await target.fetch(connection, _BUSY)}
    tables = await target.tables_as_the_service(connection, busy)
    findings = []
    for name, used in busy.items():
        if (slowest := _slowest(tables[name], used)).packing > Packing.SET_STATEMENT:
            text = f"{name} is busy, and gets {PACKINGS[slowest.packing]}, because {slowest.reason}"
            findings.append(Finding("speed", "warning", f"{text}: see `pgsluice explain {name}`"))
    return findings


def _slowest(table: Table, privileges: list[str]) -> Need:
    """Of the most ordinary write of each kind that it has had."""
    shapes = {shape.operation: shape for shape in reversed(list(typical_shapes(table)))}
    statements = [bind(shape, table) for operation, shape in shapes.items() if operation in privileges]
    return max((each.need for each in statements if not each.failure), default=Need())
