-- Every facts.Meaning of the words whose schemas and names are in the first two parameters. A null schema stands for
-- the search path, and an empty one for any. The third parameter is the note on pgsluice's own schemas.
select json_build_object('word', json_build_array(schema, word), 'kind', kind, 'oid', found.oid::int8)::text
from unnest({schemas}, $2::name[]) wanted(schema, word),
lateral (
    select found, found from unnest(case when schema is null then current_schemas(true) else array[schema] end) searched,
        cast(to_regnamespace(quote_ident(nullif(searched, ''))) as oid) found
    union all select 0, 4294967295::oid where schema = '') namespaces(low, high),
lateral (
    select 'relation', oid, relnamespace from pg_class
    where relname = word and relnamespace between low and high
        and relkind in ('r', 'p', 'f', 'v', 'm', 'S') and relpersistence <> 't'
    union all
    -- A function whose one argument is a row can also be written as if it were a column of that row.
    select case when pronargs - pronargdefaults <= 1 and oid >= 16384
        and exists(select from pg_type t where t.oid = proargtypes[0] and t.typtype in ('c', 'p'))
        then 'row function' else 'function' end, oid, pronamespace
    from pg_proc
    where proname = word and pronamespace between low and high and prorettype <> 'trigger'::regtype
        and (provolatile <> 'i' or prokind = 'a' and oid >= 16384)
    union all
    select 'type', oid, typnamespace from pg_type
    where typname = word and typnamespace between low and high and oid >= 16384
    offset 0) found(kind, oid, namespace)
where namespace::regnamespace::text !~ '^pg_(toast|temp)' and obj_description(namespace, 'pg_namespace') is distinct from $3
