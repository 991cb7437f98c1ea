-- Format 2 of pgsluice's tables. The functions are in functions/, and are replaced apart from any format.

-- Applications append while this runs, and lock these tables in other orders. So it takes them all or gives them all
-- up, well before anyone who waits for it looks for a deadlock.
do $$
declare
    usual text := current_setting('lock_timeout');
    deadlock_milliseconds int := (select setting::int from pg_settings where name = 'deadlock_timeout');
begin
    perform set_config('lock_timeout', least(100, deadlock_milliseconds / 10 + 1)::text, true);
    loop
        begin
            lock table {schema}.producers, {schema}.queue, {schema}.verdicts, {schema}.installation;
            exit;
        exception when lock_not_available then
            perform pg_sleep(0.2);
        end;
    end loop;
    perform set_config('lock_timeout', usual, true);
end $$;

alter table {schema}.installation
    -- The kind of queue that the last leader read: redis or postgres.
    add queue text,
    -- A digest of the functions that are installed.
    add functions text,
    -- For the queue inside the database: the last position that is known to be durably applied.
    add applied_position bigint not null default 0,
    -- The server that the service last reached, and the queue's position then. It is null once a loss is recorded.
    add incarnation text,
    add first_position bigint;
-- In format 1, only batches from Redis left marks.
update {schema}.installation set queue = 'redis' where exists(select from {schema}.marks);

-- A publication of all tables refuses to delete from one that has no replica identity.
alter table {schema}.verdicts replica identity full;

alter table {schema}.failed
    add application text,
    add tags jsonb not null default '{}',
    add settings jsonb not null default '{}';

-- The values that writes asked for with `returning`. They commit with their write, so a crash cannot change them.
create table {schema}.returned (
    producer text collate "C",
    number bigint,
    stored_at timestamptz not null default now(),
    data bytea not null,
    primary key (producer, number)
);
create index on {schema}.returned (stored_at);

-- Format 1 failed several calls that shared a message as unreadable. They can be retried.
update {schema}.failed set operation = 'call' where operation = 'unreadable' and channel like 'call:%';

-- A producer's row writes now keep their place behind its calls, as well as behind its bulk writes.
drop index {schema}.queue_producer_id_idx;
create index on {schema}.queue (producer, id) where channel not like 'row:%';

drop function {schema}.fingerprint, {schema}.catalog_is_current, {schema}.check_catalog, {schema}.place_messages;

-- The token of the producer's last send, by which a repeat of that send is known.
alter table {schema}.producers add token text;

-- The functions that append make these checks, at far less cost than a constraint that is read anew for each insert.
alter table {schema}.queue drop constraint queue_rows_check, drop constraint queue_channel_check;

-- While a snapshot is open, every old version of a row stays, and finding the row by a key that does not change means
-- passing them all. So the two rows that change with each send or each look are found by the number that changes.
alter table {schema}.producers drop constraint producers_pkey, add primary key (id, sent), reset (fillfactor),
    set (vacuum_truncate = false);
-- Its one row has the last position given out.
create table {schema}.placed (position bigint primary key) with (vacuum_truncate = false);
insert into {schema}.placed select position from {schema}.installation;
alter table {schema}.installation drop position;

-- Proof that writes were appended in an application's own transaction, and that the transaction committed.
create table {schema}.enlisted (
    producer text collate "C",
    first bigint,
    last bigint not null,
    transaction_id xid8 not null default pg_current_xact_id(),
    appended_at timestamptz not null default clock_timestamp(),
    primary key (producer, first)
);
create index on {schema}.enlisted (appended_at);

-- Writes whose messages a batch has deleted from the queue inside the database, in a commit that may not be durable
-- yet. Their receipts wait until the service has seen that it is, and has removed the row.
create table {schema}.unconfirmed (
    id bigint generated always as identity primary key,
    batch text not null,
    producer text collate "C" not null,
    numbers int8multirange not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);
create index on {schema}.unconfirmed (batch);
create index on {schema}.unconfirmed (producer, upper(numbers));

-- Always empty. A barrier writes to it, since a commit that has written nothing waits for no disk and no standby.
create table {schema}.barriers (backend integer primary key) with (vacuum_truncate = false);

-- The database's high-water mark for each Redis that it has drained: how far the service saw that queue get.
create table {schema}.high_water (
    queue text primary key,
    address text not null,
    witnessed bigint not null,
    position bigint not null,
    backlog jsonb not null,
    noted_at timestamptz not null default now()
);

-- Each time that the queue or the database was found to have less than it once had.
create table {schema}.losses (
    id bigint generated always as identity primary key,
    noticed_at timestamptz not null default now(),
    server text not null check (server in ('queue', 'database')),
    description text not null,
    -- The period of the writes that may be lost. Its start is null where that is not known.
    since timestamptz,
    until timestamptz not null,
    -- The destinations known to be affected, each with its number of rows or null. There may be others.
    destinations jsonb not null default '{}',
    acknowledged_at timestamptz
);
