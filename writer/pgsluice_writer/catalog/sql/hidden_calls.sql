-- Every facts.HiddenCall.
select json_build_object('routine', routine::int8, 'types', types::int8[], 'operator', operator)::text
from (
    select castfunc, array[castsource, casttarget], null from pg_cast where oid >= 16384
    union all
    select oprcode::oid, array[oprleft, oprright], oprname from pg_operator where oid >= 16384
) found(routine, types, operator)
join pg_proc on pg_proc.oid = routine
where provolatile <> 'i'
