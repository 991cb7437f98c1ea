-- How a batch takes its writes exactly once, and how it makes sure that a commit has lasted.

-- A producer has one row in `marks` for each channel. While a snapshot is open, as during pg_dump, the row's dead versions
-- stay, and a lookup passes all that have the same key. So the key includes a lap, which rises with every 512 numbers.
-- Looking from the highest lap down then finds the live version first. Within a lap, an update changes no index.
create or replace function {schema}.lap_of(number bigint) returns bigint language sql immutable as $$
    select number >> 9
$$;

-- A mark only moves over numbers that it has not yet passed. That skips a replay, fences a stale process,
-- and waits for a COMMIT whose reply was lost.
create or replace function {schema}.move_marks(producers text[], channels uuid[], firsts bigint[], lasts bigint[])
returns void language plpgsql {by_lookup} as $$
declare
    moved bigint;
    made bigint := 0;
begin
    update {schema}.marks mark set last = span.last, lap = {schema}.lap_of(span.last), moved_at = now()
    from unnest(producers, channels, firsts, lasts) span(producer, channel, first, last), lateral (
        select ctid as place from {schema}.marks where producer = span.producer and channel = span.channel
        order by lap desc limit 1) present
    where mark.ctid = present.place and mark.last < span.first;
    get diagnostics moved = row_count;
    if moved < cardinality(producers) then
        -- The update changes nothing. It waits for a rival, and above read committed it fails if one has committed unseen.
        insert into {schema}.first_marks select * from unnest(producers, channels) span(producer, channel)
        where (select lap from {schema}.marks where producer = span.producer and channel = span.channel
            order by lap desc limit 1) is null
        on conflict (producer, channel) do update set producer = excluded.producer;
        -- This looks again, and so sees the mark of any transaction that the last statement waited for.
        insert into {schema}.marks (producer, channel, last, lap)
        select producer, channel, last, {schema}.lap_of(last)
        from unnest(producers, channels, lasts) span(producer, channel, last)
        where (select lap from {schema}.marks where producer = span.producer and channel = span.channel
            order by lap desc limit 1) is null;
        get diagnostics made = row_count;
    end if;
    if moved + made < cardinality(producers) then
        raise 'these writes were already applied' using errcode = 'SL002';
    end if;
end $$;

-- The value for `unconfirmed.reach`, or the least that a receipt need look for.
create or replace function {schema}.reach_of(number bigint, transaction_id bigint) returns bigint language sql immutable as $$
    select case when number < {first_enlisted} then number else coalesce(transaction_id, 0) end
$$;

-- The same rule for the queue inside the database, where a batch deletes the messages that it applies.
create or replace function {schema}.claim_messages(producers text[], firsts bigint[], starts integer[], stops integer[])
returns void language plpgsql {by_lookup} as $$
declare
    claimed bigint;
begin
    -- A vacuum usually finds the queue empty. Given a join, the planner would then read all of it, dead rows and all.
    with locked as materialized (
        select q.place, part.producer, part.first, q.rows, part.start, part.stop
        from unnest(producers, firsts, starts, stops) part(producer, first, start, stop), lateral (
            select ctid as place, rows from {schema}.queue
            where producer = part.producer and first = part.first and done = part.start for update skip locked) q),
    finished as (
        delete from {schema}.queue where ctid = any(array(select place from locked where stop = rows)) returning 1),
    begun as (
        update {schema}.queue q set done = locked.stop from locked
        where q.ctid = locked.place and locked.stop < locked.rows returning 1),
    noted as (
        insert into {schema}.unconfirmed (batch, producer, numbers, is_enlisted, reach)
        select current_setting('application_name'), producer, range_agg(int8range(first + start, first + stop)),
            first >= {first_enlisted}, {schema}.reach_of(max(first + stop - 1), pg_current_xact_id()::text::bigint)
        from locked group by 2, 4)
    select (select count(*) from finished) + (select count(*) from begun) into claimed;
    if claimed <> cardinality(producers) then
        raise 'these writes were already applied' using errcode = 'SL002';
    end if;
end $$;

-- A commit can be visible before it is durable: ending a backend that waits for a synchronous standby leaves it so.
-- Once a transaction that calls this has committed with no warning, all that was visible before it is durable too.
create or replace function {schema}.barrier() returns void language plpgsql {by_lookup} as $$
begin
    perform {schema}.commit_durably();
    insert into {schema}.barriers values (pg_current_xact_id());
    delete from {schema}.barriers where transaction_id = pg_current_xact_id();
end $$;

-- Makes this transaction's COMMIT wait for the disk, and show its warning if the wait for a standby is cancelled.
create or replace function {schema}.commit_durably() returns text language sql as $$
    select set_config('client_min_messages', 'warning', true) || case current_setting('synchronous_commit')
        when 'off' then set_config('synchronous_commit', 'on', true) else '' end
$$;

-- Producers that find the same loss one after another add nothing to what is on record.
create or replace function {schema}.note_forgotten_writes(lost_by text) returns void language sql as $$
    insert into {schema}.losses (server, description, until)
    select lost_by, 'a producer found that the ' || lost_by || ' had forgotten writes that it had accepted', now()
    where not exists(
        select from {schema}.losses
        where server = lost_by and acknowledged_at is null and noticed_at > now() - interval '10 minutes')
$$;

-- Opens one of many transactions that hold a single write each. They do not wait for the disk: a barrier follows.
-- A null `lock_milliseconds` leaves the database's own lock timeout in force.
create or replace function {schema}.open_for_one(tag text, lock_milliseconds text) returns boolean language sql as $$
    select set_config('application_name', tag, true) || set_config('synchronous_commit', 'off', true)
        || case when lock_milliseconds is null then '' else set_config('lock_timeout', lock_milliseconds, true) end
        is not null
$$;

-- `move_marks` for such a transaction. The mark is usually in the lap of the number before, which is quicker to try first.
create or replace function {schema}.move_one_mark(
    tag text, lock_milliseconds text, sender text, in_channel uuid, low bigint, high bigint)
returns void language plpgsql set enable_seqscan = off as $$
declare
    is_open boolean := {schema}.open_for_one(tag, lock_milliseconds);
begin
    update {schema}.marks set last = high, lap = {schema}.lap_of(high), moved_at = now()
    where producer = sender and channel = in_channel and lap = {schema}.lap_of(low - 1) and last < low;
    if not found then
        perform {schema}.move_marks(array[sender], array[in_channel], array[low], array[high]);
    end if;
end $$;

-- Makes the receipts of these spans wait, as `claim_messages` does, until the batch is confirmed.
create or replace function {schema}.hold_receipts(producers text[], firsts bigint[], lasts bigint[])
returns void language sql as $$
    insert into {schema}.unconfirmed (batch, producer, numbers, is_enlisted, reach)
    select current_setting('application_name'), producer, range_agg(int8range(first, last, '[]')),
        first >= {first_enlisted}, {schema}.reach_of(max(last), pg_current_xact_id()::text::bigint)
    from unnest(producers, firsts, lasts) part(producer, first, last) group by 2, 4
$$;

-- `claim_messages` for such a transaction. `hold_receipts` has been called for all of its neighbours at once.
create or replace function {schema}.claim_one_part(
    tag text, lock_milliseconds text, sender text, message bigint, start integer, stop integer, is_last boolean)
returns void language plpgsql set enable_seqscan = off as $$
declare
    is_open boolean := {schema}.open_for_one(tag, lock_milliseconds);
begin
    if is_last then
        delete from {schema}.queue where producer = sender and first = message and done = start;
    else
        update {schema}.queue set done = stop where producer = sender and first = message and done = start;
    end if;
    if not found then
        raise 'these writes were already applied' using errcode = 'SL002';
    end if;
end $$;
