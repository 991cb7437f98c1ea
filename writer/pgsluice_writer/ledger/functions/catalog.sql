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

-- Changes whenever anything changes that the service has assumed of a table.
create or replace function {schema}.fingerprint(in_schema text, named text, relations oid[], neighbours oid[], routines oid[])
returns text language plpgsql stable set plan_cache_mode = force_generic_plan set enable_seqscan = off as $$
begin
    return concat_ws(' ',
        {schema}.find_relation(in_schema, named), {schema}.privileges(relations[1]), row_security_active(relations[1]),
        (select sum(hashint8(version::text::int8)) || '/' || count(*) from (
            select xmin from pg_class where oid = any(relations)
            union all select xmin from pg_attribute where attrelid = any(relations) and attnum > 0
            union all select xmin from pg_attrdef where adrelid = any(relations)
            union all select xmin from pg_index where indrelid = any(relations)
            union all select xmin from pg_constraint where conrelid = any(relations)
            union all select xmin from pg_rewrite where ev_class = any(relations)
            union all select xmin from pg_policy where polrelid = any(relations)
            union all select xmin from pg_inherits where inhparent = any(relations)
            union all select xmin from pg_trigger where tgrelid = any(relations || neighbours)
            union all select xmin from pg_proc where oid = any(routines)) catalog(version)));
end $$;

create or replace function {schema}.catalog_is_current(tables jsonb) returns boolean language plpgsql stable as $$
begin
    return not exists(
        select from jsonb_to_recordset(tables)
            x(schema text, name text, relations oid[], neighbours oid[], routines oid[], print text)
        where x.print <> {schema}.fingerprint(x.schema, x.name, x.relations, x.neighbours, x.routines));
end $$;

create or replace function {schema}.check_catalog(tables jsonb) returns void language plpgsql as $$
begin
    if not {schema}.catalog_is_current(tables) then
        raise 'a table has changed' using errcode = 'SL001';
    end if;
end $$;
