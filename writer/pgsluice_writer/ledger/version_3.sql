-- Format 3 of pgsluice's tables. The functions are in functions/, and are replaced apart from any format.

-- It moves whenever a caller waits for a write that the service may be gathering. Drawing from it waits for nobody.
create sequence {schema}.waits;

drop function if exists {schema}.take_send, {schema}.progress_of_span;
