-- How a batch finds its locked rows, and sets their writes aside. The package `aside` has the theory.

-- Locks the rows that have these keys, and returns the numbers, from 1, of the keys whose rows someone else has locked.
-- With `waits` it waits for those instead. It returns none where the service may not ask.
create or replace function {schema}.locked_among(relation regclass, columns text[], mode text, waits boolean, keys json)
returns setof bigint language plpgsql as $$
declare
    rows text;
begin
    if (select has_schema_privilege(relnamespace, 'usage') and not row_security_active(oid)
            and has_any_column_privilege(oid, 'update') from pg_class where oid = relation)
        and (select bool_and(has_column_privilege(relation, name, 'select')) from unnest(columns) name)
    then
        -- The subquery has the planner look each key up, as the write itself will.
        select format('select from %s t where %s', relation, string_agg(
            format('t.%I = (key ->> %s)::%s', attname, number - 1, format_type(atttypid, -1)), ' and '))
        into rows from unnest(columns) with ordinality x(name, number)
        join pg_attribute on attrelid = relation and attname = name;
        return query execute format(
            'select number from json_array_elements($1) with ordinality x(key, number)
             where case when not exists(%1$s for %2$s %3$s) then exists(%1$s offset 0) end',
            rows, mode, case when not waits then 'skip locked' end) using keys;
    end if;
end $$;

-- The arrays have an element for each write, in order. If one of `tables` is locked as a whole, every write to it would
-- come here in turn, so this refuses them, and they wait in the queue.
create or replace function {schema}.set_aside(
    producers text[], firsts bigint[], counts integer[], positions bigint[], times float8[], channels text[],
    bodies text[], drawn_values text[], tables oid[])
returns void language plpgsql as $$
begin
    if cardinality(tables) > 0 and exists(
        select from pg_locks
        where locktype = 'relation' and relation = any(tables)
            and database = (select oid from pg_database where datname = current_database())
            and mode in ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock'))
    then
        raise 'a whole table is locked' using errcode = 'lock_not_available';
    end if;
    insert into {schema}.aside (producer, first, rows, position, accepted_at, channel, body, drawn)
    select producer, first, count, position, to_timestamp(time), channel, decode(body, 'hex'), decode(nullif(drawn, ''), 'hex')
    from unnest(producers, firsts, counts, positions, times, channels, bodies, drawn_values)
        with ordinality x(producer, first, count, position, time, channel, body, drawn, number)
    order by number;
end $$;

-- Removing a write in the transaction that applies it is what applies it once.
create or replace function {schema}.claim_aside(producers text[], firsts bigint[]) returns void language plpgsql {by_lookup} as $$
declare
    removed bigint;
begin
    delete from {schema}.aside where ctid = any(array(
        select (select ctid from {schema}.aside where producer = x.producer and first = x.first)
        from unnest(producers, firsts) x(producer, first)));
    get diagnostics removed = row_count;
    if removed < cardinality(producers) then
        raise 'these writes were already applied' using errcode = 'SL002';
    end if;
end $$;

-- The sessions at the head of what this one waits for: those that wait for no lock themselves, if there are any.
create or replace function {schema}.holders_of(waiter integer) returns table (pid integer, "user" text, application text)
language sql as $$
    with recursive ahead(pid) as (
        select unnest(pg_blocking_pids(waiter)) union select unnest(pg_blocking_pids(pid)) from ahead)
    select ahead.pid, usename::text, application_name from ahead left join pg_stat_activity a on a.pid = ahead.pid
    order by cardinality(pg_blocking_pids(ahead.pid)) > 0 fetch first 1 row with ties
$$;
