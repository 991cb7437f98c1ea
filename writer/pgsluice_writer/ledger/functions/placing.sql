-- How the service reads the queue inside the database.

-- Gives the oldest visible messages their positions, unless another process has done so since `expected`.
-- A row write behind its producer's bulk writes or calls gets a stream of its own, where it delays nobody else.
create or replace function {schema}.place_messages(expected bigint, most integer)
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
                    select min(b.id) from {schema}.queue b
                    where b.producer = q.producer and b.channel not like 'row:%'), true)
                then q.channel else q.channel || '@' || q.producer end
            from next where q.ctid = next.ctid
            returning q.stream, q.rows, q.size, q.position, q.width, q.accepted_at),
        counted as (update {schema}.installation set position = expected + (select count(*) from moved))
        select m.stream collate "default", sum(m.rows), sum(m.size), min(m.position), max(m.position), max(m.width),
            extract(epoch from min(m.accepted_at))::float8
        from moved m group by 1;
end $$;
