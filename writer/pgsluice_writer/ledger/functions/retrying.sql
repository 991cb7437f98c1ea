-- How a retried write is judged, in the transaction that applies it. retry/judging.py has the theory.

-- What decides the meaning of the service's statements. A retry runs under the same.
create or replace function {schema}.note_session() returns void language sql as $$
    update {schema}.installation set session = present
    from (select jsonb_object_agg(name, current_setting(name)) || jsonb_build_object('role', current_user)
          from unnest('{search_path,TimeZone,DateStyle,IntervalStyle}'::text[]) name) service(present)
    where session is distinct from present
$$;

create or replace function {schema}.act_as_service() returns void language plpgsql as $$
begin
    perform set_config(key, value, true) from {schema}.installation, jsonb_each_text(session);
end $$;

-- Begins to apply failed writes. Removing them in the same transaction is what applies them once.
-- `roots` are the tables in which later writes may take this transaction's versions for an older write's.
-- If it has followers, the last came after the failed writes up to `followed_until`.
create or replace function {schema}.open_retry(
    ids bigint[], roots oid[], last_position bigint, last_sequence bigint, followed_until bigint)
returns void language plpgsql as $$
declare
    removed bigint;
    own text;
begin
    perform {schema}.act_as_service();
    if followed_until is not null then
        -- They must not run a second time, after another failed insert of the same row.
        update {schema}.traits set is_in_doubt = true
        where trait = any(array(select trait from {schema}.traits where failed_id = any(ids)))
            and creates and not is_in_doubt and failed_id <= followed_until and failed_id not in (select unnest(ids));
    end if;
    delete from {schema}.failed where id = any(ids);
    get diagnostics removed = row_count;
    if removed < cardinality(ids) then
        raise 'these writes were already retried or discarded' using errcode = 'SL002';
    end if;
    with noted as (
        insert into {schema}.retried (version, relation, position, sequence)
        select pg_current_xact_id()::text::bigint, unnest(roots), last_position, last_sequence returning xmin)
    select min(xmin::text) into own from noted;
    perform set_config('synchronous_commit', 'off', true), set_config('pgsluice.own_version', coalesce(own, ''), true),
        set_config('pgsluice.restored', '', true);
end $$;

-- Whether a row may have been written since a write failed, other than by the safe retry of an earlier write.
-- A row of `retried` has the same version as the rows that it speaks for, also under a rehearsal's savepoint.
create or replace function {schema}.has_changed(
    row_version xid, root oid, noted_version bigint, horizon bigint, at_position bigint, at_sequence bigint)
returns boolean language plpgsql {by_lookup} as $$
declare
    own bigint := pg_current_xact_id()::text::bigint;
    writer bigint := own - age(row_version);
begin
    if horizon > 0 and (row_version::text = noted_version::text or writer < horizon) then
        return false;
    end if;
    return not exists(
        select from {schema}.retried r
        where version = least(writer, own) and r.xmin = row_version and relation = root
            and ((position, sequence) <= (at_position, at_sequence)
                or row_version::text = current_setting('pgsluice.own_version', true)));
end $$;

-- Says what `may_change` is to hold the next statement's rows against. The mode is safe, counters or overwrite.
create or replace function {schema}.expect_rows(
    mode text, failed_id bigint, root oid, version bigint, horizon bigint, at_position bigint, at_sequence bigint)
returns text language sql as $$
    select set_config('pgsluice.has_met_row', 'false', true) || set_config('pgsluice.is_overwriting', 'false', true)
        || set_config('pgsluice.expected', array[
            mode, failed_id::text, root::text, version::text, horizon::text, at_position::text, at_sequence::text]::text, true)
$$;

-- The high cost has the planner call it last, and so only for the rows that the write matches.
create or replace function {schema}.may_change(row_version xid, held jsonb) returns boolean language plpgsql cost 100000 as $$
declare
    expected text[] := current_setting('pgsluice.expected');
    has_changed boolean := {schema}.has_changed(
        row_version, expected[3]::oid, expected[4]::bigint, expected[5]::bigint, expected[6]::bigint, expected[7]::bigint);
begin
    perform set_config('pgsluice.has_met_row', 'true', true), set_config('pgsluice.is_overwriting', has_changed::text, true);
    if has_changed and expected[1] = 'safe' then
        raise 'the row has changed' using errcode = 'SL101';
    elsif has_changed then
        -- This transaction's version must not hide that change from the retries that come after it.
        delete from {schema}.retried r
        where version = pg_current_xact_id()::text::bigint and r.xmin::text = current_setting('pgsluice.own_version');
        insert into {schema}.overwritten (failed_id, destination, held)
        select expected[2]::bigint, expected[3]::oid::regclass::text, held where held is not null;
    end if;
    return true;
end $$;

-- The SQLSTATE that keeps back a write which finds no row, or null.
create or replace function {schema}.why_missing(
    failed_id bigint, root oid, row_key text, sought bigint, may_be_absent boolean, at_position bigint, at_sequence bigint)
returns text language plpgsql {by_lookup} as $$
begin
    if exists(select from {schema}.traits t where trait = sought and creates and t.failed_id < why_missing.failed_id) then
        return 'SL103';
    elsif may_be_absent or exists(
        select from {schema}.retried
        where removed_key = row_key and relation = root and (position, sequence) <= (at_position, at_sequence))
    then
        return null;
    end if;
    return 'SL102';
end $$;

-- After a write that is not to overwrite anything.
create or replace function {schema}.check_row_was_met(
    deletes boolean, failed_id bigint, root oid, row_key text, sought bigint, may_be_absent boolean, at_position bigint,
    at_sequence bigint)
returns void language plpgsql as $$
declare
    code text;
begin
    if not current_setting('pgsluice.has_met_row')::boolean then
        code := {schema}.why_missing(failed_id, root, row_key, sought, may_be_absent, at_position, at_sequence);
    elsif deletes and row_key is not null then
        insert into {schema}.retried (version, relation, position, sequence, removed_key)
        values (pg_current_xact_id()::text::bigint, root, at_position, at_sequence, row_key);
    end if;
    if code is not null then
        raise 'the row is missing' using errcode = code;
    end if;
end $$;

-- The rows that followers may change are listed in a setting, each as a space, its table's OID and its place.
create or replace function {schema}.note_restored(relation oid, place tid) returns text language sql as $$
    select case when current_setting('pgsluice.is_overwriting', true) is distinct from 'true' then
        left(set_config('pgsluice.restored', current_setting('pgsluice.restored') || ' ' || relation || place::text, true), 0) end
$$;

create or replace function {schema}.is_restored(relation oid, place tid) returns boolean language sql stable as $$
    select strpos(current_setting('pgsluice.restored'), ' ' || relation || place::text) > 0
$$;

-- With these, the server goes straight to the rows, whatever a follower looks for.
create or replace function {schema}.restored_places() returns tid[] language sql stable as $$
    select string_to_array(trim(regexp_replace(current_setting('pgsluice.restored'), ' \d+', ' ', 'g')), ' ')::tid[]
$$;
