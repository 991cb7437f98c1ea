-- How the service reads the queue inside the database.

-- Gives their positions to the oldest visible messages whose ids are in `unseen`, unless another process has placed any
-- since `expected`. queues/postgres/unseen.py says why it is told where to look. For the same reason it is told an id
-- below which no bulk write or call remains. If one of the transactions in `awaited` has ended, `unseen` is not the whole
-- of it, so it places nothing, and returns one row with only `open_xids` and `waits`.
--
-- It returns a row for each stream. If the messages are few and small, it returns a row for each of those instead,
-- with its producer, first number and body, which saves reading them. The last row has only the last five
-- columns, or only `waits` if there was nothing to place. Only the leader calls it, so it is made anew, and its columns can change.
drop function if exists {schema}.place_messages;
create function {schema}.place_messages(
    expected bigint, most integer, unseen int8multirange, bulk_floor bigint, awaited bigint[])
returns table (
    stream text, rows bigint, bytes bigint, head bigint, last bigint, width integer, accepted float8,
    producer text, first bigint, body bytea,
    still_unseen int8multirange, highest_id bigint, own_xid bigint, open_xids bigint[], waits bigint)
language plpgsql {by_lookup} as $$
declare
    before_look pg_snapshot := pg_current_snapshot();
    places tid[];
    ids int8multirange;
    are_few boolean;
begin
    -- This is read first, so that the write which a caller waits for is among those that are placed.
    waits := coalesce(pg_sequence_last_value('{schema}.waits'), 0);
    select array_agg(place order by id), range_agg(int8range(id, id + 1)), count(*) <= 256 and sum(size) <= 262144
    into places, ids, are_few from (
        select message.* from unnest(unseen) gap, lateral (
            select ctid as place, id, size from {schema}.queue
            where position is null and id >= lower(gap) and id <= coalesce(upper(gap) - 1, 9223372036854775807)
            order by id limit most) message
        order by id limit most) oldest;
    if cardinality(awaited) > 0 then
        open_xids := array(select pg_snapshot_xip(pg_current_snapshot())::text::bigint);
        if not awaited <@ open_xids then
            return next;
            return;
        end if;
    end if;
    if places is null then
        perform from {schema}.placed where position = expected;
    else
        update {schema}.placed set position = expected + cardinality(places) where position = expected;
    end if;
    if not found then
        raise 'another process has read the queue' using errcode = 'SL002';
    elsif places is null then
        open_xids := null;
        return next;
        return;
    end if;
    -- A crash may lose this, but then it loses every batch that followed from it too.
    perform set_config('synchronous_commit', 'off', true);
    return query
        with moved as (
            -- A row write behind its producer's bulk writes or calls gets a stream of its own, where it delays nobody else.
            update {schema}.queue q set position = expected + number, stream = case
                when q.channel like 'row:%' and coalesce(q.id < (
                    select min(b.id) from {schema}.queue b
                    where b.producer = q.producer and b.channel not like 'row:%' and b.id >= bulk_floor), true)
                then q.channel else q.channel || '@' || q.producer end
            from unnest(places) with ordinality next(place, number) where q.ctid = next.place
            returning q.*)
        select m.stream collate "default", sum(m.rows), sum(m.size), min(m.position), max(m.position), max(m.width),
            date_part('epoch', min(m.accepted_at)), min(m.producer) collate "default", min(m.first),
            string_agg(m.body, '') filter (where are_few), null::int8multirange, null::int8, null::int8, null::int8[], null::int8
        from moved m group by m.stream, case when are_few then m.position end;
    still_unseen := unseen - ids;
    highest_id := upper(ids) - 1;
    own_xid := pg_current_xact_id()::text;
    open_xids := array(select pg_snapshot_xip(before_look)::text::bigint);
    return next;
end $$;

-- Tells receipts that these batches' commits are durable. If a crash undoes this, a barrier removes the rows again.
create or replace function {schema}.confirm_batches(batches text[]) returns setof bigint language plpgsql {by_lookup} as $$
begin
    perform set_config('synchronous_commit', 'off', true);
    return query delete from {schema}.unconfirmed where batch = any(batches) returning id;
end $$;
