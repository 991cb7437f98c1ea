-- Every facts.Meaning of the words in the first parameter. The second is the note on pgsluice's own schemas.
select json_build_object(
    'word', word, 'kind', kind, 'oid', found.oid::int8, 'schema', nspname,
    'is_visible', nspname = any(current_schemas(true))
)::text
from (
    select relname, 'relation', oid, relnamespace from pg_class
    where relname = any($1::name[]) and relkind in ('r', 'p', 'f', 'v', 'm') and relpersistence <> 't'
    union all
    -- A function whose one argument is a row can also be written as if it were a column of that row.
    select proname, case when pronargs - pronargdefaults <= 1 and oid >= 16384
        and exists(select from pg_type t where t.oid = proargtypes[0] and t.typtype in ('c', 'p'))
        then 'row function' else 'function' end, oid, pronamespace
    from pg_proc
    where proname = any($1::name[]) and prorettype <> 'trigger'::regtype
        and (provolatile <> 'i' or prokind = 'a' and oid >= 16384)
    union all
    select typname, 'type', oid, typnamespace from pg_type where typname = any($1::name[]) and oid >= 16384
) found(word, kind, oid, namespace)
join pg_namespace n on n.oid = namespace
where nspname !~ '^pg_(toast|temp)' and obj_description(n.oid, 'pg_namespace') is distinct from $2
