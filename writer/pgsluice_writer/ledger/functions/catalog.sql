-- How a batch finds out that a table is no longer as the service described it. catalog/fingerprint.py has the theory.
--
-- A database may have a schema for each of thousands of tenants, with the same names in all. So every lookup by name
-- gives the index its schema too.

create or replace function {schema}.search_path() returns oid[] language plpgsql stable as $$
begin
    return array(
        select to_regnamespace(quote_ident(schema)) from unnest(current_schemas(true)) schema
        where not starts_with(schema, 'pg_temp'));
end $$;

-- The planner puts this function's text in place of its calls.
create or replace function {schema}.relation_named(in_schema name, named name, path oid[])
returns table (relation oid, namespace oid) language sql stable as $$
    select found, namespace
    from unnest(case when in_schema is null then path else array[to_regnamespace(quote_ident(in_schema))::oid] end)
        with ordinality searched(namespace, rank),
    lateral (select oid from pg_class where relname = named and relnamespace = namespace offset 0) relation(found)
    order by rank limit 1
$$;

create or replace function {schema}.find_relation(in_schema text, named text) returns oid language plpgsql stable as $$
declare
    path oid[] := {schema}.search_path();
begin
    return (select relation from {schema}.relation_named(in_schema::name, named::name, path));
end $$;

create or replace function {schema}.privileges(relation oid) returns text[] language plpgsql stable as $$
begin
    return array(
        select privilege from pg_class, unnest('{insert,update,delete,select}'::text[]) privilege
        where oid = relation and has_schema_privilege(relnamespace, 'usage')
            and case privilege when 'delete' then has_table_privilege(oid, privilege)
                else has_any_column_privilege(oid, privilege) end);
end $$;

create or replace function {schema}.is_in_progress(id bigint) returns boolean language plpgsql as $$
begin
    return pg_xact_status(id::text::xid8) = 'in progress';
exception when invalid_parameter_value then
    return false;  -- The row is so old that the ids have wrapped around since.
end $$;

-- Whether a visible row, with this xmin, was written by the transaction `own`. Only then can its writer be in progress.
create or replace function {schema}.is_own(version bigint, own bigint) returns boolean language sql as $$
    select case when (version - own) & 4294967295 < 1000000
        then {schema}.is_in_progress(own + ((version - own) & 4294967295)) else false end
$$;

-- A number for each object, in the order of the arguments, which changes whenever the object does.
-- Changing a row of the catalog gives it a new xmin. A kind with no objects is skipped, to save starting its query.
create or replace function {schema}.versions(
    schemas name[], names name[], relations oid[], referring oid[], referred oid[], routines oid[], types oid[],
    word_schemas name[], words name[])
returns bigint[] language plpgsql stable set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off as $$
declare
    path oid[] := case when array_position(schemas || word_schemas, null) > 0 then {schema}.search_path() end;
    -- TimescaleDB makes a chunk, with its foreign keys, inside the insert that first needs it. So what this transaction
    -- has added does not count. Its savepoints' ids follow its own.
    own bigint := pg_current_xact_id_if_assigned()::text::bigint;
    -- These are the publications, and the schemas that they have. It is null if there are none.
    publications bigint := (select sum(hashint8(xmin::text::int8)) from pg_publication);
    hidden_calls bigint;
    numbers bigint[];
begin
    if publications is not null then
        publications := publications + (select coalesce(sum(hashint8(xmin::text::int8)), 0) from pg_depend where classid = 6237);
    end if;
    numbers := array(
        select (select hash_record(row(
                    relation, has_schema_privilege(namespace, 'usage'), row_security_active(relation),
                    has_any_column_privilege(relation, 'insert'), has_any_column_privilege(relation, 'update'),
                    has_any_column_privilege(relation, 'select'), has_table_privilege(relation, 'delete'),
                    has_table_privilege(relation, 'insert'), publications, case when publications is not null then (
                        select count(*) from pg_partition_ancestors(relation) join pg_publication_rel on prrelid = relid) end
                ))::int8
                from {schema}.relation_named(schemas[at], names[at], path))
        from generate_subscripts(names, 1) at
    ) || array(
        -- The flags in pg_class spare most tables most of the lookups. A new default changes its pg_attribute row.
        select (select sum(hashint8(version)) from pg_class c, lateral (
            select hash_record(row(
                relname, relnamespace, relkind, relowner, relacl, relrowsecurity, relforcerowsecurity, relispartition))
            union all select xmin::text::int8 from pg_attribute where attrelid = c.oid and attnum > 0
            union all select xmin::text::int8 + case when indisunique
                then (select hashtext(relname) from pg_class where oid = indexrelid) else 0 end
                from pg_index where indrelid = c.oid
            union all select xmin::text::int8 from pg_constraint where conrelid = c.oid and (relhastriggers or relchecks > 0)
            union all select xmin::text::int8 from pg_trigger
                where tgrelid = c.oid and relhastriggers and (not tgisinternal or tgfoid >= 16384)
            union all select xmin::text::int8 from pg_rewrite where ev_class = c.oid and relhasrules
            union all select xmin::text::int8 from pg_policy where polrelid = c.oid and relrowsecurity
            union all select xmin::text::int8 from pg_publication_rel where prrelid = c.oid and publications is not null
            union all select xmin::text::int8 from pg_inherits
                where inhparent = c.oid and relhassubclass and not {schema}.is_own(xmin::text::int8, own)
            ) catalog(version) where c.oid = relation)
        from unnest(relations) relation
    ) || array(
        select (select sum(hashint8(xmin::text::int8)) from pg_constraint where conrelid = relation and contype = 'f')
        from unnest(referring) relation
    ) || array(
        select (select sum(hashint8(xmin::text::int8)) from pg_trigger
            where tgrelid = relation and not {schema}.is_own(xmin::text::int8, own))
        from unnest(referred) relation);
    if cardinality(routines) + cardinality(types) + cardinality(words) > 0 then
        -- Any code may come to use a new cast or operator, so those count towards each of these.
        select coalesce(sum(hashint8(xmin::text::int8)), 0) into hidden_calls from (
            select xmin from pg_cast where oid >= 16384 union all select xmin from pg_operator where oid >= 16384) catalog;
        numbers := numbers || array(
            select hidden_calls + (select xmin::text::int8 from pg_proc where oid = routine) from unnest(routines) routine
        ) || array(
            select hidden_calls + (select sum(hashint8(xmin::text::int8)) from (
                select xmin from pg_type where oid = type
                union all select xmin from pg_constraint where contypid = type) catalog)
            from unnest(types) type
        ) || array(
            select hidden_calls + coalesce((select sum(hashint8(version)) from (
                select one, one from unnest(case when word_schemas[at] is null then path
                    else array[to_regnamespace(quote_ident(nullif(word_schemas[at], '')))::oid] end) one
                union all select 0, 4294967295::oid where word_schemas[at] = '') namespaces(low, high), lateral (
                    select xmin::text::int8 from pg_proc where proname = words[at] and pronamespace between low and high
                    -- Each table has a type of the same name, so this sees tables come and go too.
                    union all select oid::int8 + typnamespace::int8 from pg_type
                    where typname = words[at] and typnamespace between low and high
                        and typnamespace <> pg_my_temp_schema() and not pg_is_other_temp_schema(typnamespace)
                ) catalog(version)), 0)
            from generate_subscripts(words, 1) at);
    end if;
    return array_replace(numbers, null, 0);
end $$;

create or replace function {schema}.check_catalog(versions bigint[], expected bigint[]) returns void language plpgsql as $$
begin
    if versions <> expected then
        raise 'a table has changed' using errcode = 'SL001';
    end if;
end $$;
