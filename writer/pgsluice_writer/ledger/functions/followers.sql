-- What is kept beside a failed write, so that it can be retried without harm. ledger/followers.py has the theory.

-- The version of each row that a failed write would have changed, by the question's key. It is 0 where there is no row.
-- A question is {key, table, where}. One that cannot be answered is left out, and its write is then in doubt.
create or replace function {schema}.row_versions(questions jsonb, settings jsonb) returns jsonb language plpgsql strict as $$
declare
    question jsonb;
    version bigint;
    keys text[] := '{}';
    versions bigint[] := '{}';
    is_answered boolean;
begin
    for question in select jsonb_array_elements(questions) loop
        begin
            version := null;
            is_answered := false;
            if question ? 'table' then
                perform set_config(key, value, true) from jsonb_each_text(settings);
                execute format('select xmin::text::int8 from %s where %s', question ->> 'table',
                    (select string_agg(format('%I = %L', key, value), ' and ') from jsonb_each_text(question -> 'where')))
                into version;
            end if;
            is_answered := true;
            raise 'undo the settings';
        exception when others then
            null;
        end;
        if is_answered then
            keys := array_append(keys, question ->> 'key');
            versions := array_append(versions, coalesce(version, 0));
        end if;
    end loop;
    return (select coalesce(jsonb_object_agg(key, number), '{}') from unnest(keys, versions) answers(key, number));
end $$;

create or replace function {schema}.note_witness() returns void language sql as $$
    insert into {schema}.witnesses values (pg_current_xact_id()::text::bigint) on conflict do nothing
$$;

-- Whether a failed write would have created a row in the table whose root this is.
create or replace function {schema}.is_awaiting(root oid) returns boolean language sql stable as $$
    select exists(select from {schema}.awaiting where relation = root::regclass and is_watched)
$$;

create or replace function {schema}.check_awaiting(roots oid[], expected boolean[]) returns void language plpgsql as $$
begin
    if exists(
        select from unnest(roots, expected) x(root, awaits)
        where awaits <> (root in (select relation::oid from {schema}.awaiting where is_watched)))
    then
        raise 'an insert has failed, or has been retried' using errcode = 'SL003';
    end if;
end $$;

-- After failed writes have gone. The lock waits for any batch that is adding one.
create or replace function {schema}.tidy_awaiting() returns void language plpgsql as $$
begin
    delete from {schema}.witnesses where not exists(select from {schema}.failed where witness = version);
    if exists(select from {schema}.awaiting) then
        lock table {schema}.awaiting in exclusive mode;
        with latest as (select unnest(creates_in) as relation, max(id) as id from {schema}.failed group by 1),
        gone as (delete from {schema}.awaiting where relation not in (select relation from latest))
        update {schema}.awaiting a set is_watched = false, keys = '{}' from latest
        where latest.relation = a.relation and id <= doubted_until and is_watched;
    end if;
end $$;

-- Deletes the followers that no failed write comes before. It keeps no batch waiting.
create or replace function {schema}.tidy_followers() returns void language sql as $$
    with oldest as materialized (
        select unnest(creates_in || 0::regclass) as relation, min(id) as id from {schema}.failed group by 1)
    delete from {schema}.followers f
    where not exists(select from oldest where oldest.relation = f.relation and oldest.id <= after_id)
        or (trait <> 0 and not exists(select from {schema}.traits t where t.trait = f.trait and creates))
$$;

create or replace function {schema}.retry_lock() returns bigint language sql immutable as $$
    select hashtextextended('{name}: retry', 0)
$$;

-- A retry holds this lock exclusively for a moment at a time, so it is worth waiting longer for than a row is.
create or replace function {schema}.wait_out_retry() returns void language sql set lock_timeout = '10s' as $$
    select pg_advisory_xact_lock_shared({schema}.retry_lock())
$$;

-- The planner inlines this, so the lock costs next to nothing while it is free. Some tables take it for each write.
create or replace function {schema}.keep_retries_out() returns void language sql as $$
    select case when not pg_try_advisory_xact_lock_shared({schema}.retry_lock()) then {schema}.wait_out_retry() end
$$;

-- Those of the traits that a failed insert has, unless it is in doubt already.
create or replace function {schema}.find_watched(sought bigint[]) returns setof bigint language plpgsql stable {by_lookup} as $$
begin
    return query select distinct trait from {schema}.traits where trait = any(sought) and creates and not is_in_doubt;
end $$;

-- The arrays have an element for each followers.Follower, in the order accepted.
create or replace function {schema}.keep_followers(
    roots oid[], sought bigint[], producers text[], sequences bigint[], positions bigint[], channels text[], bodies text[])
returns void language plpgsql {by_lookup} as $$
declare
    latest bigint := (select last_value from {schema}.failed_id_seq);
    is_full boolean := pg_table_size('{schema}.followers') > {max_follower_bytes};
    alike record;
    is_lost boolean;
    kept bigint[] := '{}';
    kept_roots oid[] := '{}';
begin
    for alike in
        select root, trait, count(*) as writes, bool_or(body = '') as has_lost
        from unnest(roots, sought, bodies) x(root, trait, body) group by 1, 2 order by 1, 2
    loop
        is_lost := is_full or alike.has_lost;
        if alike.trait = 0 then
            update {schema}.awaiting set
                wide_followers = case when wide_followers + alike.writes > {max_wide_followers} then 0
                    else wide_followers + alike.writes end,
                doubted_until = case when is_lost or wide_followers + alike.writes > {max_wide_followers} then latest
                    else doubted_until end
            where relation = alike.root::regclass and is_watched;
            kept_roots := case when found and not is_full then kept_roots || alike.root else kept_roots end;
        elsif is_lost or alike.writes + (select count(*) from {schema}.followers where trait = alike.trait) > {max_followers} then
            update {schema}.traits set is_in_doubt = true where trait = alike.trait and creates and not is_in_doubt;
        else
            kept := kept || alike.trait;
        end if;
    end loop;
    insert into {schema}.followers (relation, trait, after_id, producer, sequence, position, channel, body)
    select root, trait, latest, producer, sequence, position, channel, decode(body, 'hex')
    from unnest(roots, sought, producers, sequences, positions, channels, bodies)
        with ordinality x(root, trait, producer, sequence, position, channel, body, number)
    where body <> '' and (trait in (select unnest(kept)) or (trait = 0 and root = any(kept_roots))) order by number;
end $$;

-- A relation, and all that inheritance or partitioning joins it to.
create or replace function {schema}.kin_of(relation oid) returns setof oid language sql stable as $$
    with recursive kin(member) as (
        select relation
        union
        select other from kin, lateral (
            select inhparent from pg_inherits where inhrelid = member
            union all select inhrelid from pg_inherits where inhparent = member) next(other))
    select member from kin
$$;

-- Records a followers.Reach, for the failed writes with lower ids than `before`, or for all.
create or replace function {schema}.note_reach(roots oid[], key_ids bigint[], families oid[], before bigint)
returns void language plpgsql as $$
declare
    until bigint;
begin
    if not exists(select from {schema}.awaiting where is_watched) then
        return;
    end if;
    update {schema}.awaiting set keys = keys || fresh
    from (select root, array_agg(key) from unnest(roots, key_ids) x(root, key) group by 1) used(root, fresh)
    where relation = root::regclass and not keys @> fresh;
    if families is null or cardinality(families) > 0 then
        until := coalesce(before - 1, (select last_value from {schema}.failed_id_seq));
        update {schema}.awaiting set doubted_until = until
        where is_watched and doubted_until < until
            and (families is null or exists(select from {schema}.kin_of(relation) kin where kin = any(families)));
    end if;
end $$;
