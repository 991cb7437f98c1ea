-- One JSON document for each {oid, members, swept} in the parameter.
-- Expressions are read from their stored trees: pg_get_expr would wait for a locked table.
select json_build_object(
    'oid', c.oid::int8,
    'schema', n.nspname,
    'name', c.relname,
    'kind', c.relkind,
    'schema_note', obj_description(n.oid, 'pg_namespace'),
    'utf8', current_setting('server_encoding') = 'UTF8',
    'ruled', c.relhasrules,
    'secured', row_security_active(c.oid),
    'foreign', exists(select from pg_class where oid = any(wanted.members) and relkind = 'f'),
    'deferrable', exists(select from pg_constraint where conrelid = any(wanted.members) and condeferrable)
        or exists(select from pg_trigger where tgrelid = any(wanted.members) and tgdeferrable),
    'columns', array(
        select json_build_object(
            'name', a.attname,
            'type', base.oid::int8,
            'array_type', case when base.typtype <> 'c' and base.typdelim = ',' then base.typarray::int8 else 0 end,
            'domain_array_type', case when t.typtype = 'd' then t.typarray::int8 else 0 end,
            'modifier', base.modifier,
            'is_enum', base.typtype = 'e',
            'deterministic', coalesce((select collisdeterministic from pg_collation where oid = a.attcollation), true),
            'not_null', exists(
                select from pg_attribute where attrelid = any(wanted.members) and attname = a.attname and attnotnull),
            'default', case
                when a.attidentity <> '' then 'fresh'
                when tree.text is null then 'other'
                when tree.text !~ 'CASE|SQLVALUEFUNCTION' and calls.names <@ array[
                    'nextval', 'gen_random_uuid', 'uuid_generate_v1', 'uuid_generate_v4', 'uuidv4', 'uuidv7']::name[]
                    then 'fresh'
                when calls.names && '{currval,lastval}' then 'session'
                when base.oid <> 'date'::regtype and (tree.text ~ 'SQLVALUEFUNCTION :op [1-8] ' or calls.names && array[
                    'now', 'transaction_timestamp', 'statement_timestamp', 'txid_current', 'pg_current_xact_id']::name[])
                    then 'clock'
                else 'other' end,
            'generated', a.attgenerated <> '',
            'always_identity', a.attidentity = 'a',
            'indexed', exists(
                select from pg_index join pg_attribute on attrelid = indrelid and attnum = any(indkey)
                where indrelid = any(wanted.members) and attname = a.attname))
        from pg_attribute a
        join pg_type t on t.oid = a.atttypid
        cross join lateral (
            with recursive chain(oid, modifier) as (
                select a.atttypid, a.atttypmod
                union all
                select typbasetype, greatest(modifier, typtypmod) from chain join pg_type using (oid) where typtype = 'd')
            select oid, modifier, typtype, typdelim, typarray from chain join pg_type using (oid) where typtype <> 'd') base
        cross join lateral (
            select coalesce((select adbin from pg_attrdef where adrelid = c.oid and adnum = a.attnum), t.typdefaultbin)::text
            ) tree(text)
        cross join lateral (
            select array_agg(proname) filter (where proname !~ '^int[248]$')
            from regexp_matches(tree.text, ':(?:op)?funcid (\d+)', 'g') id
            join pg_proc on pg_proc.oid = id[1]::oid) calls(names)
        where a.attrelid = c.oid and a.attnum > 0 and not a.attisdropped
        order by a.attnum),
    'indexes', array(
        select json_build_object(
            'unique', i.indisunique or i.indisexclusion,
            'primary', i.indisprimary and i.indrelid = c.oid,
            'deferrable', not i.indimmediate,
            'plain', i.indexprs is null and i.indpred is null,
            'regular', i.indrelid = c.oid and i.indisvalid and not i.indisexclusion
                and i.indexprs is null and i.indpred is null
                and not exists(select from pg_opclass where oid = any(i.indclass) and not opcdefault)
                and not exists(select from pg_collation where oid = any(i.indcollation) and not collisdeterministic),
            'columns', array(
                select attname from pg_attribute
                where attrelid = i.indrelid and attnum > 0 and not attisdropped
                    and (attnum = any(i.indkey[0:i.indnkeyatts - 1])
                        or concat(i.indexprs, i.indpred) ~ (':varattno (0|' || attnum || ') '))
                order by attname))
        from pg_index i
        join pg_class index_class on index_class.oid = i.indexrelid
        where i.indrelid = any(wanted.members) and (i.indrelid = c.oid or not index_class.relispartition)
        order by i.indisprimary desc, i.indexrelid),
    'checked', array(
        select attname from pg_constraint
        join pg_attribute on attrelid = conrelid and (attnum = any(conkey) or 0 = any(conkey))
        where conrelid = any(wanted.members) and contype = 'c'),
    'partition_columns', array(
        select attname from pg_partitioned_table
        join pg_attribute on attrelid = partrelid and (attnum = any(partattrs) or 0 = any(partattrs))
        where partrelid = any(wanted.members) or c.relispartition),
    'triggers', array(
        select distinct jsonb_build_object(
            'routine', tgfoid::int8, 'events', tgtype & 28, 'before_row', tgtype & 67 = 3, 'deferrable', tgdeferrable)
        from pg_trigger where tgrelid = any(wanted.members) and not tgisinternal and tgtype & 28 <> 0),
    'policy_relations', array(
        select refobjid::int8 from pg_policy
        join pg_depend on classid = 'pg_policy'::regclass and objid = pg_policy.oid
        where polrelid = any(wanted.members) and refclassid = 'pg_class'::regclass),
    'routines', array(
        select json_build_object(
            'oid', p.oid::int8, 'name', p.proname, 'language', l.lanname, 'source', p.prosrc,
            'cascaded', not p.oid = any(own.oids),
            'immutable', p.provolatile = 'i' and p.prorettype <> 'trigger'::regtype)
        from pg_proc p
        join pg_language l on l.oid = p.prolang
        where p.oid = any(own.oids || array(
            select tgfoid from pg_trigger where tgrelid = any(wanted.swept) and not tgisinternal and tgtype & 24 <> 0)))
)::text
from jsonb_to_recordset($1) wanted(oid oid, members oid[], swept oid[])
join pg_class c on c.oid = wanted.oid
join pg_namespace n on n.oid = c.relnamespace
cross join lateral (
    select array(
        select tgfoid from pg_trigger where tgrelid = any(wanted.members) and not tgisinternal
        union
        select refobjid from pg_depend
        join (
            select 'pg_attrdef'::regclass, oid from pg_attrdef where adrelid = any(wanted.members)
            union all select 'pg_constraint'::regclass, oid from pg_constraint where conrelid = any(wanted.members)
            union all select 'pg_constraint'::regclass, pg_constraint.oid
                from pg_attribute join pg_constraint on contypid = atttypid where attrelid = c.oid
            union all select 'pg_type'::regclass, atttypid from pg_attribute join pg_type on oid = atttypid
                where attrelid = c.oid and typtype = 'd'
            union all select 'pg_policy'::regclass, oid from pg_policy where polrelid = any(wanted.members)
            union all select 'pg_rewrite'::regclass, oid from pg_rewrite where ev_class = any(wanted.members)
            union all select 'pg_trigger'::regclass, oid from pg_trigger where tgrelid = any(wanted.members)
        ) owner(classid, objid) using (classid, objid)
        where refclassid = 'pg_proc'::regclass)) own(oids)
