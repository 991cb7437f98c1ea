-- Every model.Overload of the function that a schema, or null, and a name may mean, in the order of the search path.
select json_build_object(
    'oid', p.oid::int8, 'schema', nspname, 'schema_note', obj_description(n.oid, 'pg_namespace'),
    'is_procedure', prokind = 'p', 'types', proargtypes::oid[]::int8[],
    'names', array(
        select name from unnest(proargnames, proargmodes) argument(name, mode)
        where coalesce(mode, 'i') in ('i', 'b', 'v'))
)::text
from pg_proc p join pg_namespace n on n.oid = pronamespace
where proname = $2::text::name and coalesce(nspname = $1::text, nspname = any(current_schemas(true)))
order by array_position(current_schemas(true), nspname)
