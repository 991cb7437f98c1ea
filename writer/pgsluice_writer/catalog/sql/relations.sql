-- One facts.Relation for each {oid, members} in the parameter.
select json_build_object(
    'oid', c.oid::int8,
    'root', coalesce(pg_partition_root(c.oid)::oid, c.oid)::int8,
    'schema', n.nspname,
    'name', c.relname,
    'kind', c.relkind,
    'schema_note', obj_description(n.oid, 'pg_namespace'),
    'has_rules', c.relhasrules,
    'has_active_policies', row_security_active(c.oid),
    'is_hypertable', hypertable.is_one,
    'may_read_versions', has_table_privilege(c.oid, 'select') is true,
    'has_foreign_member', exists(select from pg_class where oid = any(wanted.members) and relkind = 'f'),
    'is_published', exists(select from pg_publication) and exists(
        select from unnest(wanted.members || array(select pg_partition_ancestors(c.oid)::oid)) related
        where exists(select from pg_publication where puballtables)
            or exists(select from pg_publication_rel where prrelid = related)
            -- This is pg_publication_namespace, which PostgreSQL 14 lacks.
            or exists(select from pg_depend where classid = 6237 and refclassid = 'pg_namespace'::regclass
                and refobjid = (select relnamespace from pg_class where oid = related))),
    'attributes', array(
        select json_build_object(
            'column', json_build_object(
                'name', a.attname,
                'number', a.attnum,
                'type', base.oid::int8,
                'array_type', case when base.typtype <> 'c' and base.typdelim = ',' then base.typarray::int8 else 0 end,
                'is_domain', t.typtype = 'd',
                'domain_array_type', case when t.typtype = 'd' then t.typarray::int8 else 0 end,
                'element_type', case when t.typcategory = 'A' and t.typtype <> 'd' and t.typdelim = ','
                    then t.typelem::int8 else 0 end,
                'type_sql', format_type(base.oid, -1),
                -- A cast to a length would cut text short, where storing it fails.
                'stored_as_sql', format_type(base.oid, case when base.typcategory in ('S', 'V') or exists(
                    select from pg_type element where element.oid = base.typelem and element.typcategory in ('S', 'V'))
                    then -1 else base.modifier end),
                'modifier', base.modifier,
                'may_hold_time', base.oid <> 'date'::regtype and exists(
                    select from pg_type held where held.oid in (base.oid, base.typelem)
                        and (held.typcategory in ('D', 'R', 'C') or held.typtype = 'd')),
                'is_enum', base.typtype = 'e',
                'has_binary_form', base.typcategory not in ('S', 'E') and base.typsend::oid <> 0 and not exists(
                    select from pg_type element where element.oid = base.typelem and element.typsend::oid = 0),
                'deterministic', coalesce((select collisdeterministic from pg_collation where oid = a.attcollation), true),
                'not_null', exists(
                    select from pg_attribute where attrelid = any(wanted.members) and attname = a.attname and attnotnull),
                'generated', a.attgenerated <> '',
                'always_identity', a.attidentity = 'a',
                'indexed', exists(
                    select from pg_index join pg_attribute on attrelid = indrelid and attnum = any(indkey)
                    where indrelid = any(wanted.members) and attname = a.attname)),
            'default', coalesce(d.adbin, t.typdefaultbin)::text,
            'is_identity', a.attidentity <> '',
            'may_insert', has_column_privilege(c.oid, a.attnum, 'insert') is true,
            -- The table is locked before ids are drawn, which takes a grant on all of it.
            'sequence', case when has_table_privilege(c.oid, 'insert') then drawn.only_sequence end,
            'is_short_of_values', drawn.is_short is true)
        from pg_attribute a
        join pg_type t on t.oid = a.atttypid
        left join pg_attrdef d on d.adrelid = c.oid and d.adnum = a.attnum
        cross join lateral (
            select case when count(*) = 1 and bool_and(has_sequence_privilege(seqrelid, 'usage, update'))
                    then min(seqrelid::int8) end,
                bool_or(abs((seqmax::numeric - seqmin) / seqincrement) < 1e7 and not seqcycle)
            from pg_sequence where (a.attidentity <> '' or d.oid is not null) and seqrelid = any(array(
                select refobjid from pg_depend
                where classid = 'pg_attrdef'::regclass and objid = d.oid and refclassid = 'pg_class'::regclass
                union all
                select objid from pg_depend
                where refclassid = 'pg_class'::regclass and refobjid = c.oid and refobjsubid = a.attnum
                    and classid = 'pg_class'::regclass and deptype = 'i'))) drawn(only_sequence, is_short)
        cross join lateral (
            with recursive chain(oid, modifier) as (
                select a.atttypid, a.atttypmod
                union all
                select typbasetype, greatest(modifier, typtypmod) from chain join pg_type using (oid) where typtype = 'd')
            select oid, modifier, typtype, typdelim, typarray, typcategory, typsend, typelem
            from chain join pg_type using (oid) where typtype <> 'd') base
        where a.attrelid = c.oid and a.attnum > 0 and not a.attisdropped
        order by a.attnum),
    'member_types', array(
        select distinct atttypid::int8 from pg_attribute where attrelid = any(wanted.members) and attnum > 0),
    'indexes', array(
        select json_build_object(
            'unique', i.indisunique or i.indisexclusion,
            'primary', i.indisprimary and i.indrelid = c.oid,
            'deferrable', not i.indimmediate,
            'has_expressions', i.indexprs is not null or i.indpred is not null,
            'oid', i.indexrelid::int8,
            'name', index_class.relname,
            'built_on', array(
                select attname from pg_attribute
                where attrelid = i.indrelid and attnum > 0 and i.indrelid = c.oid and i.indisvalid and i.indisunique
                    and (attnum = any(i.indkey[0:i.indnkeyatts - 1]) or i.indexprs ~ (':varattno ' || attnum || ' '))
                order by attname),
            'equates_nulls', coalesce((to_jsonb(i) ->> 'indnullsnotdistinct')::bool, false),
            'equates_columns', i.indrelid = c.oid and i.indisvalid and not i.indisexclusion and i.indexprs is null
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
            -- A chunk has a copy of each of its hypertable's indexes, which ends with that one's name.
            and not (hypertable.is_one and i.indrelid <> c.oid and exists(
                select from pg_index own join pg_class own_class on own_class.oid = own.indexrelid
                where own.indrelid = c.oid and own.indisunique = i.indisunique and own.indclass = i.indclass
                    and starts_with(own_class.relname, substring(
                        index_class.relname from '^(?:.*?_[0-9]+_chunk|[0-9]+(?:_[0-9]+)?)_(.*)$'))))
        order by i.indisprimary desc, i.indexrelid),
    'checks', array(
        select json_build_object(
            'oid', k.oid::int8,
            'is_plain', conrelid = c.oid and 0 < all(conkey),
            'columns', array(
                select attname from pg_attribute
                where attrelid = conrelid and attnum > 0 and not attisdropped and (attnum = any(conkey) or 0 = any(conkey))))
        from pg_constraint k
        where conrelid = any(wanted.members) and contype = 'c' and (conrelid = c.oid or conislocal) and conkey is not null
        order by k.oid::int8),  -- The cast keeps the planner from walking all constraints in the order of their index.
    'policy_columns', array(
        select distinct attname from pg_policy
        join pg_attribute on attrelid = polrelid and concat(polqual, polwithcheck) ~ (':varattno (0|' || attnum || ') ')
        where polrelid = c.oid and attnum > 0 and not attisdropped and row_security_active(c.oid)),
    'generated_from', array(
        select distinct source.attname from pg_attribute made
        join pg_attrdef on adrelid = made.attrelid and adnum = made.attnum
        join pg_attribute source on source.attrelid = made.attrelid and adbin::text ~ (':varattno ' || source.attnum || ' ')
        where made.attrelid = any(wanted.members) and made.attgenerated <> ''),
    'partition_columns', array(
        select distinct attname from pg_partitioned_table
        join pg_attribute on attrelid = partrelid and (attnum = any(partattrs) or 0 = any(partattrs))
        where partrelid = any(wanted.members) or c.relispartition
        union
        select attname from pg_constraint join pg_attribute on attrelid = conrelid and attnum = any(conkey)
        where hypertable.is_one and conrelid = any(wanted.members) and conrelid <> c.oid and contype = 'c' and conislocal),
    'triggers', array(
        select distinct jsonb_build_object(
            'name', tgname, 'routine', tgfoid::int8, 'is_before_row', tgtype & 67 = 3, 'deferrable', tgdeferrable,
            'condition', tgqual::text, 'first_argument', split_part(encode(tgargs, 'escape'), e'\\000', 1),
            'columns', array(select attname from pg_attribute where attrelid = tgrelid and attnum = any(tgattr)),
            'transition_tables', array_remove(array[tgoldtable, tgnewtable], null),
            -- Code that names a table may truncate it, which is taken for a kind of delete.
            'events', array(
                select event from (values (4, 'insert'), (16, 'update'), (8 | 32, 'delete')) x(bits, event)
                where tgtype & bits <> 0))
        -- PostgreSQL 14 marks a partition's copy of a user's trigger as internal.
        from pg_trigger where tgrelid = any(wanted.members) and (not tgisinternal or tgfoid >= 16384) and tgenabled <> 'D'),
    'expressions', array(
        select json_build_object('kind', kind, 'name', min(name), 'tree', tree) from (
            select 'check', conname::text, conbin::text from pg_constraint
            where conrelid = any(wanted.members) and contype = 'c'
            union all
            select 'policy', polname, unnest(array[polqual::text, polwithcheck::text])
            from pg_policy join pg_class on pg_class.oid = polrelid where polrelid = any(wanted.members) and relrowsecurity
            union all
            select case ev_type when '1' then 'view' else 'rule' end, relname, ev_qual::text || ' ' || ev_action::text
            from pg_rewrite join pg_class on pg_class.oid = ev_class where ev_class = any(wanted.members)
            union all
            -- A write through a view or a rule uses the defaults of the tables below it.
            select 'default', 'of ' || attname, coalesce(adbin, typdefaultbin)::text from pg_attribute
            join pg_type on pg_type.oid = atttypid
            left join pg_attrdef on adrelid = attrelid and adnum = attnum
            where c.relhasrules and attrelid = any(wanted.members) and attrelid <> c.oid and attnum > 0
        ) x(kind, name, tree) where tree is not null group by kind, tree)
)::text
from jsonb_to_recordset($1) wanted(oid oid, members oid[])
join pg_class c on c.oid = wanted.oid
join pg_namespace n on n.oid = c.relnamespace
-- Until it has a chunk, a hypertable is like any other table.
cross join lateral (
    select c.relkind = 'r' and c.relhassubclass and exists(select from pg_extension where extname = 'timescaledb') and coalesce(
        (select bool_and(relname ~ '_[0-9]+_chunk$') from pg_class where oid = any(wanted.members) and oid <> c.oid), false)
    offset 0) hypertable(is_one)
