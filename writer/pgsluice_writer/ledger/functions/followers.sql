-- What is kept beside a failed write, so that it can be retried without harm. ledger/followers.py has the theory.

-- The version of each row that a failed write would have changed, by the probe's key. It is 0 where there is no row.
-- A probe is {key, table, where}. One that cannot be answered is left out, and its write is then in doubt.
create or replace function {schema}.row_versions(probes jsonb, settings jsonb) returns jsonb language plpgsql strict as $$
declare
    probe jsonb;
    version bigint;
    keys text[] := '{}';
    versions bigint[] := '{}';
    is_answered boolean;
begin
    for probe in select jsonb_array_elements(probes) loop
        begin
            version := null;
            is_answered := false;
            if probe ? 'table' then
                perform set_config(key, value, true) from jsonb_each_text(settings);
                execute format('select xmin::text::int8 from %s where %s', probe ->> 'table',
                    (select string_agg(format('%I = %L', key, value), ' and ') from jsonb_each_text(probe -> 'where')))
                into version;
            end if;
            is_answered := true;
            raise 'undo the settings';
        exception when others then
            null;
        end;
        if is_answered then
            keys := array_append(keys, probe ->> 'key');
            versions := array_append(versions, coalesce(version, 0));
        end if;
    end loop;
    return (select coalesce(jsonb_object_agg(key, number), '{}') from unnest(keys, versions) answers(key, number));
end $$;

-- Whether a failed write would have created a row in the table whose root this is. 0 stands for any table.
create or replace function {schema}.is_awaiting(root oid) returns boolean language sql stable as $$
    select exists(select from {schema}.awaiting where relation::oid in (root, 0))
$$;

create or replace function {schema}.check_awaiting(roots oid[], expected boolean[]) returns void language plpgsql as $$
begin
    if not (true = any(expected) or exists(select from {schema}.awaiting)) then
        return;
    elsif exists(select from unnest(roots, expected) x(root, awaits) where {schema}.is_awaiting(root) <> awaits) then
        raise 'an insert has failed, or has been retried' using errcode = 'SL003';
    end if;
end $$;

-- After failed writes have gone. The lock waits for any batch that is adding one.
create or replace function {schema}.tidy_awaiting() returns void language plpgsql as $$
begin
    if exists(select from {schema}.awaiting) then
        lock table {schema}.awaiting in exclusive mode;
        delete from {schema}.awaiting
        where relation <> all(array(select distinct unnest(creates_in) from {schema}.failed));
    end if;
end $$;

-- A retry holds this lock exclusively for a moment at a time, so it is worth waiting longer for than a row is.
create or replace function {schema}.wait_out_retry() returns void language sql set lock_timeout = '10s' as $$
    select pg_advisory_xact_lock_shared({schema}.retry_lock())
$$;

-- The planner inlines this, so the lock costs next to nothing while it is free. Some tables take it for each write.
create or replace function {schema}.keep_retries_out() returns void language sql as $$
    select case when not pg_try_advisory_xact_lock_shared({schema}.retry_lock()) then {schema}.wait_out_retry() end
$$;

-- The numbers of those sets of traits that some failed write's rows have. The count keeps each a lookup in the index.
create or replace function {schema}.find_awaited(traits text[]) returns setof bigint language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
    return query
        select number from unnest(traits) with ordinality sought(literal, number)
        where (select count(*) from (
            select from {schema}.failed where creates @> literal::int4[] and doubt is null limit 1) one) > 0;
end $$;

-- The arrays have an element for each followers.Candidate, in the order accepted.
create or replace function {schema}.keep_followers(
    roots oid[], traits text[], kinds text[], producers text[], sequences bigint[], positions bigint[], channels text[],
    bodies text[])
returns void language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
    later record;
    creators bigint[];
begin
    for later in
        select x.* from unnest(roots, traits, kinds, producers, sequences, positions, channels, bodies)
            with ordinality x(root, traits, kind, producer, sequence, position, channel, body, number)
        where number in (select {schema}.find_awaited(keep_followers.traits)) order by number
    loop
        creators := array(
            select id from {schema}.failed f
            where creates @> later.traits::int4[] and doubt is null and creates_in && array[later.root, 0]::regclass[]
                and (failed_at <> now() or (f.position, f.sequence) < (later.position, later.sequence))
            order by f.position, f.sequence);
        if later.kind in ('deleted', 'lost') or pg_table_size('{schema}.followers') > {max_follower_bytes}
            or exists(select from {schema}.failed where id = creators[1] and followers >= {max_followers})
        then
            update {schema}.failed set doubt = case later.kind when 'deleted' then 'deleted' else 'lost' end
            where id = any(creators);
            continue;
        end if;
        -- Of many failed upserts of one row, the first brings the others forward, and the last serves if it does not.
        if later.kind = 'of one row' and cardinality(creators) > 8 then
            creators := creators[:4] || creators[cardinality(creators) - 3:];
        end if;
        update {schema}.failed set followers = followers + 1 where id = any(creators);
        insert into {schema}.followers (failed_id, producer, sequence, position, channel, body)
        select unnest(creators), later.producer, later.sequence, later.position, later.channel, decode(later.body, 'hex');
    end loop;
end $$;
