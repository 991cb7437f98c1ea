-- What producers of the queue inside the database call.
--
-- A producer's role is granted `append` and `progress`. Anyone may call the other entry points, and each asks whether
-- its caller holds one of those two grants. So adding an entry point needs no new grant, and one REVOKE closes them all.

create or replace function {schema}.require_grant(on_function regproc) returns void language plpgsql stable as $$
begin
    if not has_function_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user), on_function, 'execute')
    then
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
-- The bulk lane gets three quarters of the room, and a channel three times what it leaves free.
create or replace function {schema}.room_for(channels text[], adding bigint, out full_channel text, out room bigint)
language plpgsql as $$
declare
    queue_limit float8 := coalesce((select queue_bytes from {schema}.installation), 2 ^ 31);
begin
    with used as (select * from {schema}.queue_usage())
    select wanted, least(
            queue_limit - (select coalesce(sum(bytes), 0) from used),
            (select queue_limit * 0.75 - coalesce(sum(bytes), 0) from used where channel not like 'row:%'
             having wanted not like 'row:%')
        ) - coalesce((select bytes from used where channel = wanted), 0) / 3 - adding
    into full_channel, room from (select distinct unnest(channels)) x(wanted) order by 2 limit 1;
    if room >= 0 then
        full_channel := null;
    end if;
end $$;

-- Adds all of the messages, or none and names the channel that has no room.
-- `added_by` is the id of the savepoint or transaction that added them, so that a rollback to it can be told later.
create or replace function {schema}.add_messages(
    sender text, weigh boolean, channels text[], firsts bigint[], counts integer[], widths integer[], bodies bytea[],
    out full_channel text, out room bigint, out added_by bigint)
language plpgsql as $$
begin
    if weigh then
        select * into full_channel, room
        from {schema}.room_for(channels, (select sum(length(body) + 128) from unnest(bodies) body));
        if full_channel is not null then
            return;
        end if;
    end if;
    with added as (
        insert into {schema}.queue (producer, channel, first, rows, width, size, body)
        select sender, channel, first, count, width, length(body) + 128, body
        from unnest(channels, firsts, counts, widths, bodies) message(channel, first, count, width, body)
        returning xmin)
    select xmin::text::bigint into added_by from added limit 1;
    -- A row's xmin lacks the epoch.
    added_by := pg_current_xact_id()::text::bigint + ((added_by - pg_current_xact_id()::text::bigint) & 4294967295);
    if (select last_value from {schema}.asleep) = 1 then
        perform pg_notify('{name}', '');
    end if;
end $$;

-- Appends one send, in a transaction of its own. The send is accepted if `last_token` comes back as its own token.
-- With no token, a send is taken for a repeat by its numbers alone.
create or replace function {schema}.take_send(
    sender text, send_token text, previous bigint, idle boolean, weigh boolean,
    channels text[], firsts bigint[], counts integer[], widths integer[], bodies bytea[],
    out full_channel text, out room bigint, out last_sent bigint, out last_token text)
language plpgsql as $$
begin
    perform {schema}.commit_durably();
    -- This waits for an earlier attempt that is still committing. It also gives a repeat's COMMIT something to wait for.
    insert into {schema}.producers as p (id) values (sender)
    on conflict (id) do update set seen_at = now() returning p.sent, p.token into last_sent, last_token;
    if firsts[1] <= last_sent or (send_token is not null and last_sent > previous) then
        return;
    end if;
    select added.full_channel, added.room into full_channel, room
    from {schema}.add_messages(sender, weigh, channels, firsts, counts, widths, bodies) added;
    if full_channel is not null then
        return;
    end if;
    if last_sent < previous then
        insert into {schema}.verdicts (producer, first, last, sqlstate, message)
        values (sender, last_sent + 1, previous, case when idle then 'expired' else 'lost' end, '');
        perform {schema}.note_forgotten_writes('database') where not idle;
    end if;
    update {schema}.producers set token = send_token, sent = firsts[cardinality(firsts)] + counts[cardinality(counts)] - 1
    where id = sender returning sent, token into last_sent, last_token;
end $$;

create or replace function {schema}.send(
    sender text, send_token text, previous bigint, idle boolean, weigh boolean,
    channels text[], firsts bigint[], counts integer[], widths integer[], bodies bytea[],
    out full_channel text, out room bigint, out last_sent bigint, out last_token text)
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform {schema}.require_grant('{schema}.append');
    select * into full_channel, room, last_sent, last_token
    from {schema}.take_send(sender, send_token, previous, idle, weigh, channels, firsts, counts, widths, bodies);
end $$;

-- Appends in the caller's own transaction, which must lock nothing that another transaction wants.
-- If it returns neither a channel nor a transaction, the caller must `weigh` on another connection and call again.
create or replace function {schema}.enlist(
    sender text, weigh boolean, lock_milliseconds integer,
    channels text[], firsts bigint[], counts integer[], widths integer[], bodies bytea[],
    out full_channel text, out room bigint, out added_by bigint)
language plpgsql security definer set search_path = pg_catalog, pg_temp set lock_timeout = 0 as $$
begin
    perform {schema}.require_grant('{schema}.append'), set_config('lock_timeout', lock_milliseconds::text, true);
    -- Reading the queue would put every serializable transaction that appends in conflict with every other.
    if weigh and current_setting('transaction_isolation') = 'serializable' then
        return;
    end if;
    insert into {schema}.enlisted (producer, first, last)
    values (sender, firsts[1], firsts[cardinality(firsts)] + counts[cardinality(counts)] - 1) on conflict do nothing;
    if not found then
        added_by := pg_current_xact_id()::text::bigint;  -- This is a repeat, after an interruption.
        return;
    end if;
    select * into full_channel, room, added_by
    from {schema}.add_messages(sender, weigh, channels, firsts, counts, widths, bodies);
    if full_channel is not null then
        delete from {schema}.enlisted where producer = sender and first = firsts[1];
    end if;
end $$;

create or replace function {schema}.weigh(channels text[], adding bigint, out full_channel text, out room bigint)
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform {schema}.require_grant('{schema}.append');
    select * into full_channel, room from {schema}.room_for(channels, adding);
end $$;

-- The entry point for producers that have no tokens. `previous` is null in the caller's own transaction.
create or replace function {schema}.append(
    sender text, previous bigint, idle boolean, weigh boolean,
    channels text[], firsts bigint[], counts integer[], widths integer[], bodies bytea[],
    out full_channel text, out room bigint, out transaction_id text, out top_transaction_id text)
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if previous is null then
        weigh := weigh and current_setting('transaction_isolation') <> 'serializable';
        select * into full_channel, room, transaction_id
        from {schema}.add_messages(sender, weigh, channels, firsts, counts, widths, bodies);
        top_transaction_id := pg_current_xact_id_if_assigned();
    else
        select sent.full_channel, sent.room into full_channel, room
        from {schema}.take_send(sender, null, previous, idle, weigh, channels, firsts, counts, widths, bodies) sent;
    end if;
end $$;

grant execute on function {schema}.send, {schema}.enlist, {schema}.weigh to public;
