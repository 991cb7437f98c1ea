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
    add first_position bigint,
    -- The cluster whose transaction ids the failed table holds.
    add cluster bigint,
    -- The last leader's role and settings, under which failed writes are retried.
    add session jsonb;
update {schema}.installation set cluster = (select system_identifier from pg_control_system()), session = jsonb_build_object(
    'role', (select pg_get_userbyid(relowner) from pg_class where oid = '{schema}.failed'::regclass));
-- In format 1, only batches from Redis left marks.
update {schema}.installation set queue = 'redis' where exists(select from {schema}.marks);

-- A publication of all tables refuses to delete from one that has no replica identity.
alter table {schema}.verdicts replica identity full;

alter table {schema}.failed
    add application text,
    add tags jsonb not null default '{}',
    add settings jsonb not null default '{}',
    -- How the last retry ended, if the write is still here. The columns above keep its first failure.
    add retried_at timestamptz,
    add retry_sqlstate text,
    add retry_message text,
    -- Every transaction below this id had ended when the write failed. It is 0 where that is not known.
    add horizon bigint,
    -- The versions of its rows at that time, by their keys.
    add versions jsonb,
    -- The traits of the rows that it would have created, and the roots of their tables.
    add creates int4[],
    add creates_in regclass[],
    -- The traits of each row that it looked for.
    add seeks jsonb,
    -- How many later writes have looked for those rows, and why they cannot all follow: deleted or lost.
    add followers integer not null default 0,
    add doubt text;
-- Format 1 never changed a failed row, so its own version is that of the transaction in which the write failed.
update {schema}.failed set horizon = greatest(0, pg_current_xact_id()::text::bigint - age(xmin));
alter table {schema}.failed alter horizon set default pg_snapshot_xmin(pg_current_snapshot())::text::bigint;
create index on {schema}.failed using gin (creates) with (fastupdate = off) where creates is not null and doubt is null;
create index on {schema}.failed using gin (creates) with (fastupdate = off) where doubt is not null;

-- The later writes that looked for a row which a failed write would have created.
create table {schema}.followers (
    id bigint generated always as identity primary key,
    failed_id bigint not null references {schema}.failed on delete cascade,
    producer text not null,
    sequence bigint not null,
    position bigint not null,
    channel text not null,
    body bytea not null
);
create index on {schema}.followers (failed_id);

-- Every table that is in `failed.creates_in`.
create table {schema}.awaiting (relation regclass primary key);

-- The transactions in which failed writes were applied, each with the place of its last write in the order accepted.
create table {schema}.retried (
    id bigint generated always as identity primary key,
    version bigint not null,
    relation oid not null,
    position bigint not null,
    sequence bigint not null,
    removed_key text
);
create index on {schema}.retried (version);
create index on {schema}.retried (removed_key) where removed_key is not null;

alter table {schema}.written
    -- The table itself, by which a rename is recognised.
    add relation regclass,
    -- The columns that the privilege was used on, each with its number. "sequence" counts as a privilege.
    add columns jsonb not null default '{}';
update {schema}.written set relation = {schema}.find_relation(schema, name);

-- When a write last used each name that only an alias made good. The column is empty for the table's own name.
create table {schema}.aliases_needed (
    destination text,
    "column" text,
    needed_at timestamptz not null default now(),
    primary key (destination, "column")
);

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

-- A mark can move thousands of times a second, so it too has a key that changes. functions/claims.sql says how.
alter table {schema}.marks add lap bigint not null default 0, drop constraint marks_pkey,
    add primary key (producer, channel, lap);
-- That key cannot keep two transactions from each making a first mark, so they take turns on a row here.
create table {schema}.first_marks (producer text, channel uuid, primary key (producer, channel));

-- The functions that calls have used, so that calls wait if the service may no longer execute one.
create table {schema}.called (
    schema text,
    name text,
    arguments text,
    -- Whether its schema was on the search path.
    visible boolean not null,
    primary key (name, schema, arguments)
);

-- Proof that writes were appended in an application's own transaction, and that the transaction committed.
create table {schema}.enlisted (
    producer text collate "C",
    first bigint,
    last bigint not null,
    token text not null,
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
    numbers int8multirange not null,
    -- A receipt need only look at the rows of batches that came after its write. A producer's own numbers rise, so for
    -- those `reach` is the last of them. Writes in an application's transaction have random numbers, and so a row
    -- apart, in which it is the id of the batch's transaction.
    is_enlisted boolean not null,
    reach bigint not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);
create index on {schema}.unconfirmed (batch);
create index on {schema}.unconfirmed (producer, is_enlisted, reach);

-- Always empty. A barrier writes to it, since a commit that has written nothing waits for no disk and no standby.
create table {schema}.barriers (transaction_id xid8 primary key) with (vacuum_truncate = false);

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
