-- One parser._Types, from the types of a query's parameters, the types and names of its results, and our own schema.
with described(is_result, number, document) as (
    select is_result, number, json_build_object(
        'name', name, 'type', t.oid::int8, 'type_sql', format_type(t.oid, -1),
        'may_hold_time', exists(
            select from pg_type held where held.oid in (t.oid, t.typelem)
                and (held.typcategory in ('D', 'R', 'C') or held.typtype = 'd')),
        'has_binary_form', t.typcategory not in ('S', 'E', 'P') and t.typsend::oid <> 0 and not exists(
            select from pg_type element where element.oid = t.typelem and element.typsend::oid = 0))
    from (
        select false, number, type, '' from unnest($1::oid[]) with ordinality parameter(type, number)
        union all
        select true, number, type, name from unnest($2::oid[], $3::text[]) with ordinality result(type, name, number)
    ) wanted(is_result, number, type, name)
    join pg_type t on t.oid = type)
select json_build_object(
    'parameters', array(select document from described where not is_result order by number),
    'returned', array(select document from described where is_result order by number),
    'may_create', exists(select from pg_namespace where nspname = $4 and has_schema_privilege(oid, 'create')),
    'may_create_temporary', has_database_privilege(current_database(), 'temporary'),
    'grant_sql', format('GRANT TEMPORARY ON DATABASE %I TO %I', current_database(), current_user)
)::text
