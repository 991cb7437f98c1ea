-- Draws a batch's ids, as JSON. commit/supply.py has the theory.
--
-- It fails unless eight times as many are left, which outlasts all the tries that finding a bad write may roll back.
-- With `is_wanted` false it only makes that check.
create or replace function {schema}.draw_ids(sequence regclass, count integer, largest bigint, is_wanted boolean)
returns json language plpgsql as $$
declare
    last bigint := pg_sequence_last_value(sequence);
begin
    -- That is null for a sequence which is new or has been restarted.
    if last is null and has_sequence_privilege(sequence, 'select') then
        execute format('select last_value from %s', sequence) into last;
    end if;
    if not exists(
        select from pg_sequence where seqrelid = sequence
            and coalesce(last, seqstart) + 8.0 * count * seqincrement between greatest(seqmin, -largest) and least(seqmax, largest))
    then
        raise 'the sequence is near its end' using errcode = 'sequence_generator_limit_exceeded';
    end if;
    return array_to_json(array(select nextval(sequence) from generate_series(1, count) where is_wanted));
end $$;
