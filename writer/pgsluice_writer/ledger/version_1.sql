-- Format 1 of pgsluice's tables. A released file never changes: a later format adds a file.

create table {schema}.installation (
    only_row boolean primary key default true check (only_row),
    id uuid not null default gen_random_uuid(),
    version integer not null,
    -- For the queue inside the database: its limit, and the last position given out.
    queue_bytes bigint,
    position bigint not null default 0
);
insert into {schema}.installation (version) values (0);

-- The last sequence number applied, for each producer in each channel of a Redis queue.
create table {schema}.marks (
    producer text,
    channel uuid,
    last bigint not null,
    moved_at timestamptz not null default now(),
    primary key (producer, channel)
) with (fillfactor = 50);

create table {schema}.idempotency_keys (
    digest uuid primary key,
    claimed_at timestamptz not null default now()
);
create index on {schema}.idempotency_keys (claimed_at);

create table {schema}.failed (
    id bigint generated always as identity primary key,
    failed_at timestamptz not null default now(),
    accepted_at timestamptz not null,
    destination text not null,
    operation text not null,
    sqlstate text not null,
    message text not null,
    detail text,
    hint text,
    payload jsonb not null,
    producer text not null,
    sequence bigint not null,
    -- What a retry needs: the write's place in the order, and the write itself as a message.
    position bigint not null,
    channel text not null,
    body bytea not null
);

-- What receipts are told. It outlives the failed rows, which an operator may retry or discard.
create table {schema}.verdicts (
    producer text not null,
    first bigint not null,
    last bigint not null,
    sqlstate text not null,
    message text not null,
    decided_at timestamptz not null default now()
);
create index on {schema}.verdicts (producer, last);
create index on {schema}.verdicts (decided_at);

-- Tables that have been written, so that one which goes missing is held instead of failed.
create table {schema}.written (
    name text,
    schema text,
    privilege text,
    visible boolean not null,
    primary key (name, schema, privilege)
);

-- The columns that updates and deletes have found rows by, where no unique index covers them. For `doctor`.
create table {schema}.searches (
    schema text,
    name text,
    columns text[],
    primary key (schema, name, columns)
);

-- Append-only. The newest row with settings is the configuration; rows without record other actions.
create table {schema}.history (
    version integer primary key,
    changed_at timestamptz not null default now(),
    changed_by text not null,
    database_user text not null default session_user,
    host text not null,
    action text not null,
    reason text,
    settings jsonb
);

create table {schema}.lease (
    only_row boolean primary key default true check (only_row),
    holder text,
    backend integer,
    renewed_at timestamptz not null default '-infinity'
);
insert into {schema}.lease default values;

create unlogged table {schema}.processes (
    id text primary key,
    host text not null,
    pid integer not null,
    started_at timestamptz not null default now(),
    seen_at timestamptz not null default now(),
    report json
);

-- The queue inside the database. Ids commit out of order, so the service gives each message a position and
-- a stream once it is visible.
create table {schema}.queue (
    id bigint generated always as identity,
    position bigint,
    accepted_at timestamptz not null default clock_timestamp(),
    first bigint not null,
    rows integer not null check (rows > 0),
    done integer not null default 0,
    width integer not null,
    size integer not null,
    producer text collate "C" not null,
    channel text collate "C" not null check (channel ~ '^(row|bulk|call):[^@]+$'),
    stream text collate "C",
    body bytea not null,
    primary key (producer, first)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);
alter table {schema}.queue alter body set storage external;
create index on {schema}.queue (id) where position is null;
create index on {schema}.queue (hashtextextended(stream, 0), position) where position is not null;
create index on {schema}.queue (producer, id) where channel like 'bulk:%';

create table {schema}.producers (
    id text collate "C" primary key,
    sent bigint not null default 0,
    forgotten bigint not null default 0,
    seen_at timestamptz not null default now()
) with (fillfactor = 50);

-- 1 while the service sleeps and wants a NOTIFY. A sequence, because reading it waits for nobody.
create sequence {schema}.asleep minvalue 0;

create function {schema}.find_relation(in_schema text, named text) returns oid language plpgsql stable as $$
begin
    return (
        select c.oid from pg_class c join pg_namespace n on n.oid = c.relnamespace
        where c.relname = named::name
            and case when in_schema is null then pg_table_is_visible(c.oid) else n.nspname = in_schema::name end);
end $$;

create function {schema}.privileges(relation oid) returns text[] language plpgsql stable as $$
begin
    return array(
        select privilege from pg_class, unnest('{insert,update,delete,select}'::text[]) privilege
        where oid = relation and has_schema_privilege(relnamespace, 'usage')
            and case privilege when 'delete' then has_table_privilege(oid, privilege)
                else has_any_column_privilege(oid, privilege) end);
end $$;

-- Changes whenever anything changes that the service has assumed of a table.
create function {schema}.fingerprint(in_schema text, named text, relations oid[], neighbours oid[], routines oid[])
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

create function {schema}.catalog_is_current(tables jsonb) returns boolean language plpgsql stable as $$
begin
    return not exists(
        select from jsonb_to_recordset(tables)
            x(schema text, name text, relations oid[], neighbours oid[], routines oid[], print text)
        where x.print <> {schema}.fingerprint(x.schema, x.name, x.relations, x.neighbours, x.routines));
end $$;

create function {schema}.check_catalog(tables jsonb) returns void language plpgsql as $$
begin
    if not {schema}.catalog_is_current(tables) then
        raise 'a table has changed' using errcode = 'SL001';
    end if;
end $$;

-- A mark only moves over numbers that it has not yet passed. That skips a replay, fences a stale process,
-- and waits for a COMMIT whose reply was lost.
create function {schema}.move_marks(producers text[], channels uuid[], firsts bigint[], lasts bigint[])
returns void language plpgsql as $$
begin
    for i in 1 .. cardinality(producers) loop
        insert into {schema}.marks as mark (producer, channel, last) values (producers[i], channels[i], lasts[i])
        on conflict (producer, channel) do update set last = excluded.last, moved_at = now()
        where mark.last < firsts[i];
        if not found then
            raise 'these writes were already applied' using errcode = 'SL002';
        end if;
    end loop;
end $$;

create function {schema}.claim_messages(producers text[], firsts bigint[], starts integer[], stops integer[])
returns void language plpgsql set enable_seqscan = off set enable_hashjoin = off set enable_mergejoin = off as $$
declare
    claimed bigint;
begin
    with locked as materialized (
        select q.producer, q.first, q.rows, part.stop
        from unnest(producers, firsts, starts, stops) part(producer, first, start, stop)
        join {schema}.queue q on q.producer = part.producer and q.first = part.first and q.done = part.start
        for update of q skip locked),
    finished as (
        delete from {schema}.queue q using locked
        where q.producer = locked.producer and q.first = locked.first and locked.stop = locked.rows),
    begun as (
        update {schema}.queue q set done = locked.stop from locked
        where q.producer = locked.producer and q.first = locked.first and locked.stop < locked.rows)
    select count(*) into claimed from locked;
    if claimed <> cardinality(producers) then
        raise 'these writes were already applied' using errcode = 'SL002';
    end if;
end $$;

-- Gives the oldest visible messages their positions, unless another process has done so since `expected`.
-- A row write behind its producer's bulk work gets a stream of its own, where it delays nobody else.
create function {schema}.place_messages(expected bigint, most integer)
returns table (stream text, rows bigint, bytes bigint, head bigint, last bigint, width integer, accepted float8)
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off set enable_mergejoin = off
set jit = off as $$
begin
    if (select position from {schema}.installation) = expected and not exists(
        select from (select from {schema}.queue where position is null order by id limit 1) oldest)
    then
        return;
    end if;
    perform from {schema}.installation where position = expected for update;
    if not found then
        raise 'another process has read the queue' using errcode = 'SL002';
    end if;
    -- A crash may lose this, but then it loses every batch that followed from it too.
    perform set_config('synchronous_commit', 'off', true);
    return query
        with next as (
            select ctid, row_number() over (order by id) as number
            from {schema}.queue where position is null order by id limit most),
        moved as (
            update {schema}.queue q set position = expected + number, stream = case
                when q.channel like 'row:%' and coalesce(q.id < (
                    select min(b.id) from {schema}.queue b where b.producer = q.producer and b.channel like 'bulk:%'), true)
                then q.channel else q.channel || '@' || q.producer end
            from next where q.ctid = next.ctid
            returning q.stream, q.rows, q.size, q.position, q.width, q.accepted_at),
        counted as (update {schema}.installation set position = expected + (select count(*) from moved))
        select m.stream collate "default", sum(m.rows), sum(m.size), min(m.position), max(m.position), max(m.width),
            extract(epoch from min(m.accepted_at))::float8
        from moved m group by 1;
end $$;

-- The bytes that each channel holds. A large queue is sampled, so that the answer costs the same at any depth.
create function {schema}.queue_usage() returns table (channel text, bytes float8) language plpgsql as $$
declare
    share float8 := least(1, 256 * 8192.0 / greatest(1, pg_relation_size('{schema}.queue')));
begin
    return query
        select q.channel collate "default", sum(q.size) / share
        from {schema}.queue q tablesample system (100 * share) group by 1;
end $$;

-- Appends all of the messages, or none and names the channel that has no room.
-- `previous` is null in the caller's own transaction, which must lock nothing that the producer shares.
create function {schema}.append(
    sender text, previous bigint, idle boolean, weigh boolean,
    channels text[], firsts bigint[], counts integer[], widths integer[], bodies bytea[],
    out full_channel text, out room bigint, out transaction_id text, out top_transaction_id text)
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    known bigint;
    subtransaction bigint;
    queue_limit float8;
    adding bigint := (select sum(length(body) + 128) from unnest(bodies) body);
begin
    if previous is not null then
        if current_setting('synchronous_commit') = 'off' then
            perform set_config('synchronous_commit', 'on', true);
        end if;
        insert into {schema}.producers as p (id) values (sender)
        on conflict (id) do update set seen_at = now() returning p.sent into known;
        if firsts[1] <= known then
            return;  -- A resend.
        end if;
    end if;
    if weigh then
        queue_limit := coalesce((select queue_bytes from {schema}.installation), 2 ^ 31);
        -- The bulk lane gets three quarters of the room, and a channel three times what it leaves free.
        with used as (select * from {schema}.queue_usage())
        select wanted, least(
                queue_limit - (select coalesce(sum(bytes), 0) from used),
                (select queue_limit * 0.75 - coalesce(sum(bytes), 0) from used where channel not like 'row:%'
                 having wanted not like 'row:%')
            ) - coalesce((select bytes from used where channel = wanted), 0) / 3 - adding
        into full_channel, room from (select distinct unnest(channels)) x(wanted) order by 2 limit 1;
        if room < 0 then
            return;
        end if;
        full_channel := null;
    end if;
    with added as (
        insert into {schema}.queue (producer, channel, first, rows, width, size, body)
        select sender, channel, first, count, width, length(body) + 128, body
        from unnest(channels, firsts, counts, widths, bodies) message(channel, first, count, width, body)
        returning xmin)
    select xmin::text::bigint into subtransaction from added limit 1;
    if previous is null then
        -- The savepoint's own id, widened by the epoch, so that a rollback to it can be told later.
        known := pg_current_xact_id()::text::bigint;
        top_transaction_id := known;
        transaction_id := known + ((subtransaction - known) & 4294967295);
    else
        if known < previous then
            insert into {schema}.verdicts (producer, first, last, sqlstate, message)
            values (sender, known + 1, previous, case when idle then 'expired' else 'lost' end, '');
        end if;
        update {schema}.producers set sent = firsts[cardinality(firsts)] + counts[cardinality(counts)] - 1
        where id = sender;
    end if;
    if (select last_value from {schema}.asleep) = 1 then
        perform pg_notify('{name}', '');
    end if;
end $$;

-- What became of a producer's sequence numbers `low` to `high`, in one channel or in all.
create function {schema}.progress(
    sender text, in_channel text, low bigint, high bigint, transaction_id bigint,
    out sent bigint, out pending boolean, out forgotten bigint, out transaction_status text,
    out failed_first bigint, out failed_last bigint, out failed_state text, out failed_message text)
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    -- Asked first: once it has committed, the statements below see its messages.
    transaction_status := pg_xact_status(transaction_id::text::xid8);
    pending := coalesce(transaction_status = 'in progress', false) or exists(
        select from {schema}.queue q
        where q.producer = sender and q.first + q.done <= high and q.first + q.rows > low
            and q.channel = coalesce(in_channel, q.channel)
            and q.first between (
                select coalesce(max(first), low) from {schema}.queue where producer = sender and first <= low
            ) and high);
    select coalesce(max(p.sent), 0), coalesce(max(p.forgotten), 0) into sent, forgotten
    from {schema}.producers p where p.id = sender;
    select v.first, v.last, v.sqlstate, v.message into failed_first, failed_last, failed_state, failed_message
    from (select * from {schema}.verdicts where producer = sender and last >= low order by last limit 1) v
    where v.first <= high;
end $$;

revoke all on function {schema}.append, {schema}.progress from public;
