-- What the receipts of the queue inside the database call. producing.sql explains the grants.

-- The service then stops gathering. Only a new write can be in a gathering, so a long wait does not keep it from that.
create or replace function {schema}.say_that_a_caller_waits(sender text, floor bigint, high bigint) returns void
language plpgsql as $$
begin
    if not current_setting('transaction_read_only')::boolean and (
        select accepted_at > clock_timestamp() - interval '0.25 s' from {schema}.queue
        where producer = sender and first between floor and high order by first desc limit 1)
    then
        perform set_config('synchronous_commit', 'off', true), nextval('{schema}.waits'),
            case when pg_sequence_last_value('{schema}.asleep') > 0 then pg_notify('{name}', '') end;
    end if;
end $$;

-- What became of a producer's sequence numbers `low` to `high`, in one channel or in all.
-- No message that starts below `floor` holds any of them. It says no more of writes that are pending.
create or replace function {schema}.progress_of_span(
    sender text, in_channel text, floor bigint, low bigint, high bigint, transaction_id bigint,
    out sent bigint, out pending boolean, out forgotten bigint, out transaction_status text,
    out failed_first bigint, out failed_last bigint, out failed_state text, out failed_message text)
language plpgsql as $$
begin
    if transaction_id is not null then
        transaction_status := {schema}.status_of_enlisted(sender, low, transaction_id::text::xid8);
    end if;
    pending := coalesce(transaction_status = 'in progress', false) or exists(
        select from {schema}.queue q
        where q.producer = sender and q.first + q.done <= high and q.first + q.rows > low
            and q.channel = coalesce(in_channel, q.channel) and q.first between floor and high
    ) or exists(
        select from {schema}.aside a
        where a.producer = sender and a.first between floor and high and a.first + a.rows > low
            and a.channel = coalesce(in_channel, a.channel)
    ) or exists(
        select from {schema}.unconfirmed
        where producer = sender and is_enlisted = (low >= {first_enlisted})
            and reach >= {schema}.reach_of(low, transaction_id) and numbers && int8range(low, high, '[]'));
    if pending then
        perform {schema}.say_that_a_caller_waits(sender, floor, high);
        sent := high;
        forgotten := 0;
        return;
    end if;
    select coalesce(max(p.sent), 0), coalesce(max(p.forgotten), 0) into sent, forgotten
    from (select * from {schema}.producers p where p.id = sender order by p.sent desc limit 1) p;
    select v.first, v.last, v.sqlstate, v.message into failed_first, failed_last, failed_state, failed_message
    from (select * from {schema}.verdicts where producer = sender and last >= low order by last limit 1) v
    where v.first <= high;
end $$;

-- The same for many spans, in their order. An empty channel stands for all, and a transaction id of 0 for none.
create or replace function {schema}.progress_of_spans(
    senders text[], channels text[], floors bigint[], lows bigint[], highs bigint[], transaction_ids bigint[],
    wants_values boolean[])
returns table (
    sent bigint, pending boolean, forgotten bigint, transaction_status text,
    failed_first bigint, failed_last bigint, failed_state text, failed_message text, failed bigint, returned bytea,
    token text)
language plpgsql security definer set search_path = pg_catalog, pg_temp {by_lookup} as $$
begin
    perform {schema}.require_grant('{schema}.progress');
    for at in 1..cardinality(senders) loop
        select *, 0, null into sent, pending, forgotten, transaction_status,
            failed_first, failed_last, failed_state, failed_message, failed, returned
        from {schema}.progress_of_span(
            senders[at], nullif(channels[at], ''), floors[at], lows[at], highs[at], nullif(transaction_ids[at], 0));
        if failed_first is not null and channels[at] like 'bulk:%' then
            select sum(greatest(0, least(last, highs[at]) - greatest(first, lows[at]) + 1)) into failed from (
                select distinct first, last from {schema}.verdicts
                where producer = senders[at] and last between lows[at] and highs[at]
                union all (
                    select first, last from {schema}.verdicts where producer = senders[at] and last > highs[at]
                    order by last limit 1)) v;
        elsif wants_values[at] and not pending then
            select data into returned from {schema}.returned r where r.producer = senders[at] and r.number = lows[at];
        end if;
        if pending then
            token := null;
        elsif lows[at] < {first_enlisted} then
            token := (select p.token from {schema}.producers p where p.id = senders[at] order by p.sent desc limit 1);
        else
            token := (select e.token from {schema}.enlistment_of(senders[at], lows[at]) e where e.last >= highs[at]);
        end if;
        return next;
    end loop;
end $$;

-- It does nothing but hold a producer's grant. The parameters are those under which that was given.
create or replace function {schema}.progress(
    sender text, in_channel text, low bigint, high bigint, transaction_id bigint,
    out sent bigint, out pending boolean, out forgotten bigint, out transaction_status text,
    out failed_first bigint, out failed_last bigint, out failed_state text, out failed_message text)
language plpgsql as $$
begin
    raise 'progress only holds a grant: call progress_of_spans, or upgrade the producer' using errcode = 'feature_not_supported';
end $$;

-- The row in `enlisted` that covers a number, if there is one.
create or replace function {schema}.enlistment_of(sender text, number bigint) returns setof {schema}.enlisted
language sql stable as $$
    select * from (select * from {schema}.enlisted where producer = sender and first <= number order by first desc limit 1) e
    where last >= number
$$;

-- After a crash, a transaction id that never reached the disk is given to another transaction. So the id only says
-- when to stop waiting, and what the transaction left behind says whether it committed.
create or replace function {schema}.status_of_enlisted(sender text, number bigint, id xid8) returns text
language plpgsql as $$
declare
    status text;
begin
    begin
        status := pg_xact_status(id);  -- Asked first: once it has committed, the statements below see its rows.
    exception when invalid_parameter_value then
        status := 'aborted';  -- The id has not been given out again yet.
    end;
    if exists(select from {schema}.enlistment_of(sender, number)) then
        return 'committed';
    end if;
    return case status when 'in progress' then status else 'aborted' end;
end $$;

-- A moment is a snapshot and a time. The time keeps a transaction id that is given out again from looking old.
create or replace function {schema}.committed_by(e {schema}.enlisted, moment text) returns boolean
language sql stable as $$
    select pg_visible_in_snapshot(e.transaction_id, split_part(moment, ' ', 1)::pg_snapshot)
        and extract(epoch from e.appended_at) <= split_part(moment, ' ', 2)::numeric
$$;

-- For a flush: what became of the writes that the application's own transactions committed between two moments.
create or replace function {schema}.enlisted_progress(
    sender text, since text, inout until text, out pending boolean,
    out failed_first bigint, out failed_last bigint, out failed_state text, out failed_message text)
language plpgsql security definer set search_path = pg_catalog, pg_temp {by_lookup} as $$
begin
    perform {schema}.require_grant('{schema}.progress');
    until := coalesce(until, pg_current_snapshot() || ' ' || extract(epoch from clock_timestamp()));
    pending := exists(
        select from (
            select first from {schema}.queue where producer = sender and first >= {first_enlisted}
            union all select first from {schema}.aside where producer = sender and first >= {first_enlisted}
            union all select lower(unnest(numbers)) from {schema}.unconfirmed where producer = sender and is_enlisted
        ) unsettled(number)
        left join lateral {schema}.enlistment_of(sender, number) e on true
        where coalesce({schema}.committed_by(e, until), true));
    select v.first, v.last, v.sqlstate, v.message into failed_first, failed_last, failed_state, failed_message
    from {schema}.verdicts v, {schema}.enlistment_of(sender, v.first) e
    where not pending and v.producer = sender and v.last >= {first_enlisted}
        and {schema}.committed_by(e, until) and {schema}.committed_by(e, since) is not true
    order by e.appended_at, v.first limit 1;
end $$;

grant execute on function {schema}.progress_of_spans, {schema}.enlisted_progress to public;
