-- No key, so that a duplicate cannot hide.
create table log (producer int, number int, tag text check (tag not like '%bad'));
create index on log (producer, number);

-- Each increment adds 1 to an octal digit of its own, so a total tells how often each one ran.
create table counters (id int primary key, total bigint);

-- No trigger, so that the service may merge and regroup these writes.
create table latest (producer int, key int, number int, tag text, primary key (producer, key));

-- A trigger records every update, in the order that its row saw them.
create table registers (producer int, key int, number int, tag text, primary key (producer, key));
create table updates (position bigserial, producer int, number int);
create index on updates (producer, number);
create function record_update() returns trigger language plpgsql as $$
begin
    insert into updates (producer, number) values (new.producer, new.number);
    return null;
end $$;
create trigger record after update on registers for each row execute function record_update();

create table orders (
    id bigserial primary key, producer int, number int, tag text, xact bigint default txid_current()
);
create table items (
    order_id bigint not null references orders, producer int, number int, xact bigint default txid_current()
);
create index on orders (producer, number);

create table calls (producer int, number int, tag text);
create index on calls (producer, number);
create function record_call(producer int, number int, tag text) returns void language sql
    as 'insert into calls values (producer, number, tag)';

-- The application's own rows. Each is stored in the transaction, or savepoint, in which `using()` appends its write.
create table witnesses (kind text, producer int, number int);
