-- What producers of the queue inside the database call.
--
-- A producer's role is granted `append` and `progress`. Anyone may call the other entry points, and each asks whether
-- its caller holds one of those two grants. So adding an entry point needs no new grant, and one REVOKE closes them all.

create or replace function {schema}.holds_grant(on_function regproc) returns boolean language sql stable as $$
    select has_function_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user), on_function, 'execute')
$$;

create or replace function {schema}.require_grant(on_function regproc) returns void language plpgsql stable as $$
begin
    if not {schema}.holds_grant(on_function) then
        raise 'permission denied for function %', on_function using errcode = 'insufficient_privilege';
    end if;
end $$;

-- The bytes that each channel holds. A large queue is sampled, so that the answer costs the same at any depth.
create or replace function {schema}.queue_usage() returns table (channel text, bytes float8) language plpgsql as $$
declare
    share float8 := least(1, 256 * 8192.0 / greatest(1, pg_relation_size('{schema}.queue')));
begin
    return query
        select q.channel collate "default", sum(q.size) / share
        from {schema}.queue q tablesample system (100 * share) group by 1;
end $$;

-- The room that would be left after adding so many bytes to these channels, and one that has none, if any.
-- `room_anywhere` is the least that any channel at all would have.
-- The bulk lane gets three quarters of the room, and a channel three times what it leaves free.
create or replace function {schema}.room_for(
    channels text[], adding bigint, out full_channel text, out room bigint, out room_anywhere bigint)
language plpgsql as $$
declare
    queue_limit float8 := coalesce((select queue_bytes from {schema}.installation), 2 ^ 31);
begin
    with used as (select * from {schema}.queue_usage()),
    free as (
        select queue_limit - coalesce(sum(bytes), 0) - adding as in_all,
            queue_limit * 0.75 - coalesce(sum(bytes) filter (where channel not like 'row:%'), 0) - adding as in_bulk,
            coalesce(max(bytes), 0) as largest
        from used)
    select wanted,
        least(in_all, case when wanted not like 'row:%' then in_bulk end)
            - coalesce((select bytes from used where channel = wanted), 0) / 3,
        least(in_all, in_bulk) - largest / 3
    into full_channel, room, room_anywhere from free, (select distinct unnest(channels)) x(wanted) order by 2 limit 1;
    if room >= 0 then
        full_channel := null;
    end if;
end $$;

create or replace function {schema}.size_of(bodies bytea[]) returns bigint language sql immutable as $$
    select sum(length(body) + 128) from unnest(bodies) body
$$;

-- Whether the service wants to hear of this message. queues/postgres/listener.py explains the values.
-- A body begins with its options, and these bytes are the priority "high".
create or replace function {schema}.is_awaited(body bytea) returns boolean language sql as $$
    select case pg_sequence_last_value('{schema}.asleep')
        when 1 then true when 2 then position(decode('a468696768', 'hex') in substr(body, 1, 24)) > 0 else false end
$$;

-- Returns the id of the savepoint or transaction that added them, so that a rollback to it can be told later.
create or replace function {schema}.add_messages(
    sender text, channels text[], firsts bigint[], counts integer[], widths integer[], bodies bytea[])
returns bigint language plpgsql as $$
declare
    -- This comes before the messages draw their ids, which is how the service knows when a gap among those is final.
    top bigint := pg_current_xact_id()::text::bigint;
    added_by xid;
begin
    if (select bool_or(channel !~ '^(row|bulk|call):[^@]+$' or count < 1) from unnest(channels, counts) x(channel, count)) then
        raise 'malformed message' using errcode = 'check_violation';
    end if;
    with added as (
        insert into {schema}.queue (producer, channel, first, rows, width, size, body)
        select sender, channel, first, count, width, length(body) + 128, body
        from unnest(channels, firsts, counts, widths, bodies) message(channel, first, count, width, body)
        returning xmin)
    select xmin into added_by from added limit 1;
    perform pg_notify('{name}', '') from unnest(bodies) body where {schema}.is_awaited(body) limit 1;
    return top + ((added_by::text::bigint - top) & 4294967295);  -- A row's xmin lacks the epoch.
end $$;

-- Finds or makes the producer's row, and holds it. Changing the row gives a repeat's COMMIT something to wait for.
create or replace function {schema}.lock_producer(sender text, out last_sent bigint, out last_token text)
language plpgsql {by_lookup} as $$
begin
    -- The row's key includes its number, so only this keeps two first attempts from making a row each.
    perform pg_advisory_xact_lock(hashtextextended('{name} ' || sender, 0));
    loop
        select sent into last_sent from {schema}.producers where id = sender order by sent desc limit 1;
        if not found then
            insert into {schema}.producers (id) values (sender) returning sent into last_sent;
            return;
        end if;
        update {schema}.producers set seen_at = now() where id = sender and sent = last_sent returning token into last_token;
        exit when found;
    end loop;
end $$;

-- Appends one send, in a transaction of its own. The send is accepted if `last_token` comes back as its own token.
create or replace function {schema}.send(
    sender text, send_token text, previous bigint, idle boolean, weigh boolean,
    channels text[], firsts bigint[], counts integer[], widths integer[], bodies bytea[],
    out full_channel text, out room bigint, out room_anywhere bigint, out last_sent bigint, out last_token text)
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    last bigint := firsts[cardinality(firsts)] + counts[cardinality(counts)] - 1;
begin
    perform {schema}.require_grant('{schema}.append'), {schema}.commit_durably();
    if send_token is null then
        raise 'a send needs a token' using errcode = 'null_value_not_allowed';
    elsif weigh then
        select * into full_channel, room, room_anywhere from {schema}.room_for(channels, {schema}.size_of(bodies));
    end if;
    -- Nearly every send follows on from the last. This waits for an earlier attempt that is still committing.
    update {schema}.producers set sent = last, token = send_token, seen_at = now()
    where id = sender and sent = previous and firsts[1] > previous and full_channel is null;
    if not found then
        select * into last_sent, last_token from {schema}.lock_producer(sender);
        if firsts[1] <= last_sent or last_sent > previous then
            full_channel := null;
            return;
        elsif full_channel is not null then
            return;
        elsif last_sent < previous then
            insert into {schema}.verdicts (producer, first, last, sqlstate, message)
            values (sender, last_sent + 1, previous, case when idle then 'expired' else 'lost' end, '');
            perform {schema}.note_forgotten_writes('database') where not idle;
        end if;
        update {schema}.producers set sent = last, token = send_token where id = sender and sent = last_sent;
    end if;
    perform {schema}.add_messages(sender, channels, firsts, counts, widths, bodies);
    last_sent := last;
    last_token := send_token;
end $$;

-- The usual send, of one row-lane message that follows on from the last, at two thirds of the cost. Most of that cost is in
-- entering functions, so it calls none that cannot be inlined. If it returns false it has done nothing, and `send` decides.
--
-- A SET clause would add a twentieth, so its caller makes the settings, as queues/postgres/connection.py does. With any
-- other search path it goes no further than its first test, in which every name has its schema.
create or replace function {schema}.send_one(
    sender text, send_token text, previous bigint, channel text, count integer, width integer, body bytea)
returns boolean language plpgsql security definer as $$
begin
    if pg_catalog.current_setting('search_path') operator(pg_catalog.<>) 'pg_catalog, pg_temp' then
        return false;
    end if;
    update {schema}.producers set sent = previous + count, token = send_token, seen_at = now()
    where id = sender and sent = previous
        and {schema}.holds_grant('{schema}.append') and channel like 'row:_%' and channel not like '%@%' and count > 0;
    if not found then
        return false;
    end if;
    insert into {schema}.queue (producer, channel, first, rows, width, size, body)
    values (sender, channel, previous + 1, count, width, length(body) + 128, body);
    if {schema}.is_awaited(body) or current_setting('synchronous_commit') = 'off' then
        perform {schema}.commit_durably(), case when {schema}.is_awaited(body) then pg_notify('{name}', '') end;
    end if;
    return true;
end $$;

-- Appends in the caller's own transaction, which must lock nothing that another transaction wants.
-- If it returns neither a channel nor a transaction, the caller must `weigh` on another connection and call again.
create or replace function {schema}.enlist(
    sender text, send_token text, weigh boolean, lock_milliseconds integer,
    channels text[], firsts bigint[], counts integer[], widths integer[], bodies bytea[],
    out full_channel text, out room bigint, out room_anywhere bigint, out added_by bigint)
language plpgsql security definer set search_path = pg_catalog, pg_temp set lock_timeout = 0 as $$
begin
    perform {schema}.require_grant('{schema}.append'), set_config('lock_timeout', lock_milliseconds::text, true);
    -- Reading the queue would put every serializable transaction that appends in conflict with every other.
    if weigh and current_setting('transaction_isolation') = 'serializable' then
        return;
    end if;
    insert into {schema}.enlisted (producer, token, first, last)
    values (sender, send_token, firsts[1], firsts[cardinality(firsts)] + counts[cardinality(counts)] - 1) on conflict do nothing;
    if not found then
        added_by := pg_current_xact_id()::text::bigint;  -- This is a repeat, after an interruption.
        return;
    end if;
    if weigh then
        select * into full_channel, room, room_anywhere from {schema}.room_for(channels, {schema}.size_of(bodies));
    end if;
    if full_channel is null then
        added_by := {schema}.add_messages(sender, channels, firsts, counts, widths, bodies);
    else
        delete from {schema}.enlisted where producer = sender and first = firsts[1];
    end if;
end $$;

create or replace function {schema}.weigh(
    channels text[], adding bigint, out full_channel text, out room bigint, out room_anywhere bigint)
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform {schema}.require_grant('{schema}.append');
    select * into full_channel, room, room_anywhere from {schema}.room_for(channels, adding);
end $$;

-- It does nothing but hold a producer's grant. The parameters are those under which that was given.
create or replace function {schema}.append(
    sender text, previous bigint, idle boolean, weigh boolean,
    channels text[], firsts bigint[], counts integer[], widths integer[], bodies bytea[],
    out full_channel text, out room bigint, out transaction_id text, out top_transaction_id text)
language plpgsql as $$
begin
    raise 'append only holds a grant: call send, which takes a token, or upgrade the producer' using errcode = 'feature_not_supported';
end $$;

grant execute on function {schema}.send, {schema}.send_one, {schema}.enlist, {schema}.weigh to public;
