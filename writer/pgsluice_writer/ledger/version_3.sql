-- Format 3 of pgsluice's tables. The functions are in functions/, and are replaced apart from any format.

-- It moves whenever a caller waits for a write that the service may be gathering. Drawing from it waits for nobody.
create sequence {schema}.waits;

drop function if exists {schema}.take_send, {schema}.progress_of_span;

-- The transactions in which writes failed. A row here never changes, so its own version shows whether this server's
-- transaction ids are still those that it was written under. After a dump and restore, or logical replication, they are not.
create table {schema}.witnesses (version bigint primary key);
insert into {schema}.witnesses select pg_current_xact_id()::text::bigint from {schema}.installation
where cluster = (select system_identifier from pg_control_system()) and exists(select from {schema}.failed);
alter table {schema}.installation drop cluster;

-- Earlier formats did not keep every follower, so their failed writes count as unwatched: `creates_in` is empty.
alter table {schema}.failed drop creates, drop seeks, drop followers, drop doubt, drop creates_in;
alter table {schema}.failed
    -- The roots of the tables in which it would have created rows, and whose later writes are kept.
    add creates_in regclass[] not null default '{}',
    add witness bigint not null default pg_current_xact_id()::text::bigint;

-- The traits of the rows that failed writes would have created, or looked for.
create table {schema}.traits (
    failed_id bigint references {schema}.failed on delete cascade,
    trait bigint,
    creates boolean not null,
    -- A later write to that row could not be kept.
    is_in_doubt boolean not null default false,
    primary key (failed_id, trait)
);
create index on {schema}.traits (trait, creates, is_in_doubt);

-- A follower is stored once, however many failed writes it may follow.
delete from {schema}.followers f using {schema}.followers later
where (later.producer, later.sequence) = (f.producer, f.sequence) and (later.failed_id, later.id) > (f.failed_id, f.id);
alter table {schema}.followers drop constraint followers_failed_id_fkey;
drop index {schema}.followers_failed_id_idx;
-- It came after the failed writes up to this id.
alter table {schema}.followers rename failed_id to after_id;
alter table {schema}.followers
    -- The root of its table. It is 0 where that is not known.
    add relation regclass not null default 0,
    -- It is 0 for a write that may find any row.
    add trait bigint not null default 0;
create index on {schema}.followers (trait, relation, id);

delete from {schema}.awaiting;
alter table {schema}.awaiting
    -- The ids of the unique keys by which later writes have been ruled out.
    add keys bigint[] not null default '{}',
    -- The failed inserts up to this id are in doubt.
    add doubted_until bigint not null default 0,
    -- It is false once all are in doubt. The table's writes are then no longer looked at.
    add is_watched boolean not null default true,
    add wide_followers bigint not null default 0;

-- What rows held just before `failed retry --overwrite` changed them.
create table {schema}.overwritten (
    id bigint generated always as identity primary key,
    overwritten_at timestamptz not null default now(),
    failed_id bigint not null,
    destination text not null,
    held jsonb not null
);

drop function if exists {schema}.note_cluster, {schema}.find_awaited, {schema}.keep_followers, {schema}.open_retry,
    {schema}.expect_rows, {schema}.may_change, {schema}.check_row_was_met, {schema}.row_versions;

-- Writes that met a locked row, and those that must follow them. Their marks have moved past them.
create table {schema}.aside (
    id bigint generated always as identity,
    producer text collate "C",
    first bigint,
    rows integer not null,
    position bigint not null,
    accepted_at timestamptz not null,
    set_aside_at timestamptz not null default now(),
    channel text collate "C" not null,
    body bytea not null,
    -- The ids and times that it keeps.
    drawn bytea,
    primary key (producer, first)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);

-- How each kind of write to a table or function has lately run, for `pgsluice explain`. `way` is JSON.
create table {schema}.ways (
    destination text collate "C",
    digest uuid,
    way text not null,
    -- How many writes were sent in each form, since `way` last changed.
    copy bigint not null,
    unnest bigint not null,
    merged bigint not null,
    reference bigint not null,
    alone bigint not null,
    since timestamptz not null default now(),
    last_at timestamptz not null default now(),
    primary key (destination, digest)
);
