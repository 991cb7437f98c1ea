-- What a table's writes have used, so that writes wait when some of it has gone. statement/held.py says what follows.

-- The sequences that a column's default draws from, and that the service may not.
create or replace function {schema}.barred_sequences(relation oid, column_number smallint) returns setof regclass
language sql stable as $$
    select refobjid::regclass from pg_attrdef d
    join pg_depend on classid = 'pg_attrdef'::regclass and objid = d.oid and refclassid = 'pg_class'::regclass
    where adrelid = relation and adnum = column_number
        and case when exists(select from pg_sequence where seqrelid = refobjid)
            then not has_sequence_privilege(refobjid, 'usage, update') end
$$;

-- The record of a table that has had these names. A missing table is on record under the schema that it had.
-- Thousands of tenants may each have a table of one name, so the index is given the schema where there is one.
create or replace function {schema}.uses_of(in_schema text, names text[]) returns setof {schema}.written
language sql stable as $$
    select * from {schema}.written where name = any(names) and schema = in_schema
    union all
    select * from {schema}.written where name = any(names) and in_schema is null and visible
$$;

-- Each model.LostUse of a table. Those of the whole table come first. `target` is null if the table is missing.
create or replace function {schema}.lost_uses(in_schema text, names text[], target regclass)
returns table (privilege text, "column" text, is_missing boolean, renamed_to text, grant_sql text)
language plpgsql stable as $$
declare
    granted text[];
begin
    if not exists(select from {schema}.uses_of(in_schema, names)) then
        return;
    end if;
    granted := {schema}.privileges(target) || 'sequence'::text;
    return query
        select distinct w.privilege, '', false, null, (
            select case when has_schema_privilege(relnamespace, 'usage')
                then format('GRANT %s ON %s TO %I', upper(w.privilege), target, current_user)
                else format('GRANT USAGE ON SCHEMA %s TO %I', relnamespace::regnamespace, current_user) end
            from pg_class where oid = target)
        from {schema}.uses_of(in_schema, names) w where w.privilege <> all(granted) order by 1;
    return query
        select w.privilege, used.key, a.attnum is null,
            (select attname::text from pg_attribute
             where attrelid = w.relation and attrelid = target and attnum = used.value::int and not attisdropped
                and not w.columns ? attname),
            case when w.privilege = 'sequence'
                then format('GRANT USAGE ON SEQUENCE %s TO %I',
                    (select string_agg(each_one::text, ', ') from {schema}.barred_sequences(target, a.attnum) each_one), current_user)
                else format('GRANT %s (%I) ON %s TO %I', upper(w.privilege), used.key, target, current_user) end
        from {schema}.uses_of(in_schema, names) w cross join jsonb_each_text(w.columns) used
        left join pg_attribute a on attrelid = target and attname = used.key::name and not attisdropped
        where target is not null and case
            when a.attnum is null then true
            when w.privilege = 'sequence' then exists(select from {schema}.barred_sequences(target, a.attnum))
            else not has_column_privilege(target, a.attnum, w.privilege) end
        order by 3 desc, 2, 1;
end $$;

-- The arrays have an element for each use. An empty column stands for the privilege on the table itself.
create or replace function {schema}.note_uses(schemas text[], names text[], privileges text[], used_columns text[])
returns void language plpgsql as $$
begin
    insert into {schema}.written as w (name, schema, privilege, visible, relation, columns)
    select name, schema, privilege, {schema}.find_relation(null, name) is not null, target, coalesce((
        select jsonb_object_agg(attname, attnum) from pg_attribute where attrelid = target and attname = any(named)), '{}')
    from (
        select schema, name, privilege, array_agg(used) as named, {schema}.find_relation(schema, name) as target
        from unnest(schemas, names, privileges, used_columns) each_use(schema, name, privilege, used) group by 1, 2, 3) uses
    order by 1, 2, 3
    on conflict (name, schema, privilege) do update set relation = excluded.relation, columns = w.columns || excluded.columns;
end $$;

-- A fingerprint does not show a sequence's grants, or a role's memberships. So before a write is failed for want of a
-- privilege, this makes sure that the service knew of all that it has lost.
create or replace function {schema}.check_lost_uses(in_schema text, named text, known text[]) returns void
language plpgsql as $$
begin
    if exists(
        select from {schema}.lost_uses(in_schema, array[named], {schema}.find_relation(in_schema, named))
        where privilege || ' ' || "column" <> all(known))
    then
        raise 'a grant has been lost' using errcode = 'SL003';
    end if;
end $$;

-- The functions of a name, in every schema.
create or replace function {schema}.routines_named(named text)
returns table (schema text, arguments text, may_execute boolean, may_use_schema boolean) language sql stable as $$
    select nspname::text, oidvectortypes(proargtypes), has_function_privilege(p.oid, 'execute'), has_schema_privilege(n.oid, 'usage')
    from pg_proc p join pg_namespace n on n.oid = pronamespace where proname = named::name
$$;

-- Records the functions that a call which succeeded may have meant. `in_schema` is null if it named none.
create or replace function {schema}.note_call(in_schema text, named text) returns void language sql as $$
    insert into {schema}.called
    select schema, named, arguments, schema = any(current_schemas(false)) from {schema}.routines_named(named)
    where may_execute and may_use_schema and coalesce(schema = in_schema, schema = any(current_schemas(false)))
    order by 1, 3 on conflict do nothing
$$;

-- Holds a call that was refused or not found, if the service has lost a grant for a function on record.
-- Losing USAGE on a schema takes it off the search path, so its functions are then not found.
create or replace function {schema}.check_lost_call(in_schema text, named text, was_found boolean) returns void
language plpgsql as $$
declare
    lost record;
begin
    select * into lost from {schema}.routines_named(named) join {schema}.called using (schema, arguments)
    where name = named and coalesce(schema = in_schema, visible) and (not may_use_schema or (was_found and not may_execute))
    limit 1;
    if found then
        raise 'the service has lost a grant that it needs to call %: run `%`', named, case when lost.may_use_schema
            then format('GRANT EXECUTE ON ROUTINE %I.%I(%s) TO %I', lost.schema, named, lost.arguments, current_user)
            else format('GRANT USAGE ON SCHEMA %I TO %I', lost.schema, current_user) end using errcode = 'SL004';
    end if;
end $$;
