create role pgsluice_service login;
create schema pgsluice authorization pgsluice_service;

grant select, insert, update, delete on orders to pgsluice_service;
grant usage on sequence orders_id_seq to pgsluice_service;
