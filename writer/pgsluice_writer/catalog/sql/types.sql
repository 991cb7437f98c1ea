-- One facts.Type for each OID in the parameter.
select json_build_object(
    'oid', t.oid::int8, 'name', t.typname,
    'inner_types', array(
        select inner_type::int8 from (
            values (t.typbasetype), (t.typelem)
            union select rngsubtype from pg_range where t.oid in (rngtypid, rngmultitypid)
            union select atttypid from pg_attribute where attrelid = t.typrelid and attnum > 0) x(inner_type)
        where inner_type <> 0),
    'checks', array(select conbin::text from pg_constraint where contypid = t.oid and conbin is not null)
)::text
from pg_type t where t.oid = any($1::int8[]::oid[])
