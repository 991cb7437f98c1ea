-- The graph.Edges around the relations in the parameter: what lies below them, their ancestors, their descendants,
-- their descendants' other parents, and the kin of all those. It does not go down again from a parent, which may have
-- thousands of other children.
with recursive reached(relation, direction) as (
    select unnest($1::int8[]::oid[]), 'own'
    union
    select next.* from reached, lateral (
        select inhparent, direction from pg_inherits where inhrelid = relation
        union all
        select inhrelid, direction from pg_inherits where inhparent = relation
        union all
        select refobjid, 'own' from pg_rewrite
        join pg_depend on classid = 'pg_rewrite'::regclass and objid = pg_rewrite.oid
        where direction = 'own' and ev_class = relation and refclassid = 'pg_class'::regclass
        union all
        select confrelid, case direction when 'down' then 'beside' else 'up' end from pg_constraint
        where direction <> 'beside' and conrelid = relation and contype = 'f'
        union all
        -- No index finds the foreign keys that point to a table, but each has triggers on it.
        select (select conrelid from pg_constraint where oid = tgconstraint and contype = 'f' and confrelid = relation), 'down'
        from pg_trigger where direction in ('own', 'down') and tgrelid = relation
        offset 0) next(relation, direction)
    where next.relation is not null),
nearby(relations) as (select array(select distinct relation from reached))
select json_build_object(
    'inherits', array(
        select json_build_array(inhrelid::int8, inhparent::int8) from pg_inherits where inhrelid = any(relations)),
    'rewrites', array(
        select json_build_array(ev_class::int8, refobjid::int8)
        from pg_rewrite
        join pg_depend on classid = 'pg_rewrite'::regclass and objid = pg_rewrite.oid
        join pg_class on refclassid = 'pg_class'::regclass and pg_class.oid = refobjid
        where ev_class = any(relations) and ev_class >= 16384 and refobjid <> ev_class and relkind in ('r', 'p', 'f', 'v')
        group by ev_class, refobjid),
    'foreign_keys', array(
        select json_build_array(
            conrelid::int8, confrelid::int8, confdeltype, confupdtype,
            array(select (select attname from pg_attribute where attrelid = conrelid and attnum = number)
                from unnest(conkey) number),
            array(select (select attname from pg_attribute where attrelid = confrelid and attnum = number)
                from unnest(confkey) number))
        from pg_constraint where conrelid = any(relations) and contype = 'f' and conparentid = 0),
    'triggered', array(select distinct tgrelid::int8 from pg_trigger where tgrelid = any(relations) and not tgisinternal)
)::text
from nearby
