-- One facts.Routine for each OID in the parameter.
select json_build_object(
    'oid', p.oid::int8, 'name', p.proname, 'schema', n.nspname, 'volatility', p.provolatile,
    'schema_note', case when p.oid >= 16384 then obj_description(n.oid, 'pg_namespace') end,
    -- Under this old setting a backslash can hide a quote, so the source cannot be split as usual.
    'language', case when strpos(p.prosrc, chr(92)) > 0 and p.oid >= 16384 and (
            not current_setting('standard_conforming_strings')::bool or p.proconfig::text ~ 'standard_conforming_strings')
        then l.lanname || ' with nonstandard strings' else l.lanname end,
    'source', case when p.oid >= 16384 and l.lanname in ('sql', 'plpgsql') then p.prosrc else '' end,
    'is_trigger', p.prorettype = 'trigger'::regtype,
    'search_path', coalesce(
        (select split_part(setting, 'search_path=', 2) from unnest(p.proconfig) setting where starts_with(setting, 'search_path=')),
        case when p.prosecdef or p.proconfig::text ~ '[{,]"?role=' then current_setting('search_path') end),
    'definer', case when p.prosecdef then pg_get_userbyid(p.proowner) end,
    'trees', array(
        select tree from unnest(array[p.proargdefaults::text, p.prosqlbody::text]) tree
        where tree is not null and p.oid >= 16384),
    'calls', array(
        select part::oid::int8 from pg_aggregate, unnest(array[aggtransfn, aggfinalfn, aggcombinefn]) part
        where aggfnoid = p.oid and part::oid <> 0 and p.oid >= 16384),
    'types', array(select type::int8 from unnest(p.proargtypes::oid[] || p.prorettype) type where type >= 16384)
)::text
from pg_proc p
join pg_language l on l.oid = p.prolang
join pg_namespace n on n.oid = p.pronamespace
where p.oid = any($1::int8[]::oid[])
