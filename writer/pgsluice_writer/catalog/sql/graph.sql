-- The edges between users' relations. Objects that came with the server have OIDs below 16384.
select json_build_object(
    'inherits', array(
        select json_build_array(inhrelid::int8, inhparent::int8)
        from pg_inherits join pg_class on pg_class.oid = inhrelid
        where relkind in ('r', 'p', 'f')),
    'rewrites', array(
        select json_build_array(ev_class::int8, refobjid::int8)
        from pg_rewrite
        join pg_depend on classid = 'pg_rewrite'::regclass and objid = pg_rewrite.oid
        join pg_class on refclassid = 'pg_class'::regclass and pg_class.oid = refobjid
        where ev_class >= 16384 and refobjid <> ev_class and relkind in ('r', 'p', 'f', 'v')
        group by ev_class, refobjid),
    'foreign_keys', array(
        select json_build_array(
            conrelid::int8, confrelid::int8, confdeltype, confupdtype,
            array(select attname from pg_attribute where attrelid = conrelid and attnum = any(conkey)),
            array(select attname from pg_attribute where attrelid = confrelid and attnum = any(confkey)))
        from pg_constraint
        where contype = 'f' and conparentid = 0),
    'triggered', array(select distinct tgrelid::int8 from pg_trigger where not tgisinternal)
)::text
