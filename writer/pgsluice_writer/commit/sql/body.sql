-- One parser._Body, for the function whose name is the first parameter. The second is the note on pgsluice's schemas.
select json_build_object(
    'tree', p.prosqlbody::text,
    'canonical', pg_get_function_sqlbody(p.oid),
    -- A sequence is only a constant in the tree, but the function depends on it.
    'names_forbidden', exists(
        select from pg_depend
        join pg_class c on c.oid = refobjid and relkind = 'S'
        join pg_namespace n on n.oid = c.relnamespace
        where classid = 'pg_proc'::regclass and objid = p.oid and refclassid = 'pg_class'::regclass
            and obj_description(n.oid, 'pg_namespace') = $2),
    -- Other types could then choose a function that does something else. The server's own are judged by their names.
    'is_overloaded', exists(
        select from (
            select distinct found[1]::oid from regexp_matches(p.prosqlbody::text, ':(?:funcid|aggfnoid|winfnoid) ([0-9]+)', 'g') found
        ) called(oid)
        join pg_proc one on one.oid = called.oid
        join pg_proc other on other.proname = one.proname and other.oid <> one.oid
        where greatest(one.oid, other.oid) >= 16384 and (one.provolatile <> 'i' or other.provolatile <> 'i'))
)::text
from pg_proc p where proname = $1::text::name
