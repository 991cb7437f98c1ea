create role pgsluice_producer login;
grant usage on schema pgsluice to pgsluice_producer;
grant execute on function pgsluice.append, pgsluice.progress to pgsluice_producer;
