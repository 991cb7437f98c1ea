-- How a batch finds out that a table is no longer as the service described it.

create or replace function {schema}.find_relation(in_schema text, named text) returns oid language plpgsql stable as $$
begin
    return (
        select c.oid from pg_class c join pg_namespace n on n.oid = c.relnamespace
        where c.relname = named::name
            and case when in_schema is null then pg_table_is_visible(c.oid) else n.nspname = in_schema::name end);
end $$;

create or replace function {schema}.privileges(relation oid) returns text[] language plpgsql stable as $$
begin
    return array(
        select privilege from pg_class, unnest('{insert,update,delete,select}'::text[]) privilege
        where oid = relation and has_schema_privilege(relnamespace, 'usage')
            and case privilege when 'delete' then has_table_privilege(oid, privilege)
                else has_any_column_privilege(oid, privilege) end);
end $$;

-- Changes whenever anything changes that the service has assumed of a table or a function.
-- It covers what the destination's code can reach, and everything that the words in that code could come to mean.
create or replace function {schema}.fingerprint_of(
    in_schema text, named text, relations oid[], neighbours oid[], routines oid[], types oid[], words name[])
returns text language plpgsql stable set plan_cache_mode = force_generic_plan set enable_seqscan = off as $$
declare
    own oid := {schema}.find_relation(in_schema, named);
    versions text;
begin
    select sum(hashint8(version::text::int8)) || '/' || count(*) into versions from (
        select xmin from pg_class where oid = any(relations)
        union all select xmin from pg_attribute where attrelid = any(relations) and attnum > 0
        union all select xmin from pg_attrdef where adrelid = any(relations)
        union all select xmin from pg_index where indrelid = any(relations)
        union all select xmin from pg_constraint where conrelid = any(relations)
        union all select xmin from pg_rewrite where ev_class = any(relations)
        union all select xmin from pg_policy where polrelid = any(relations)
        union all select xmin from pg_inherits where inhparent = any(relations)
        union all select xmin from pg_trigger where tgrelid = any(relations || neighbours)) catalog(version);
    if cardinality(routines) + cardinality(types) + cardinality(words) > 0 then
        select concat(versions, ' ', sum(hashint8(version)), '/', count(*)) into versions from (
            select xmin::text::int8 from pg_proc where oid = any(routines)
            union all select xmin::text::int8 from pg_type where oid = any(types)
            union all select xmin::text::int8 from pg_constraint where contypid = any(types)
            union all select xmin::text::int8 from pg_cast where oid >= 16384
            union all select xmin::text::int8 from pg_operator where oid >= 16384
            union all select xmin::text::int8 from pg_proc where proname = any(words) and oid::int8 >= 16384
            -- Each table has a type of the same name, so this sees tables come and go too.
            union all select pg_type.oid::int8 + typnamespace::int8
                from pg_type join pg_namespace n on n.oid = typnamespace
                where typname = any(words) and nspname !~ '^pg_temp') catalog(version);
    end if;
    return concat_ws(' ', own, {schema}.privileges(own), row_security_active(own), versions);
end $$;

create or replace function {schema}.catalog_is_current(tables jsonb) returns boolean language plpgsql stable as $$
begin
    return not exists(
        select from jsonb_to_recordset(tables) x(
            schema text, name text, relations oid[], neighbours oid[], routines oid[], types oid[], words name[], print text)
        where x.print <> {schema}.fingerprint_of(x.schema, x.name, x.relations, x.neighbours, x.routines, x.types, x.words));
end $$;

create or replace function {schema}.check_catalog(tables jsonb) returns void language plpgsql as $$
begin
    if not {schema}.catalog_is_current(tables) then
        raise 'a table has changed' using errcode = 'SL001';
    end if;
end $$;
