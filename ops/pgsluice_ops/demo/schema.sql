create table posts (id int primary key, likes int not null default 0 check (likes >= 0), seen timestamptz);
create table products (id int primary key, stock int not null check (stock >= 0));
create table orders (id bigint generated always as identity primary key, number int not null unique);
create table items (order_id bigint not null references orders, product_id int not null references products);
create table page_views (page text primary key, hits bigint not null);
create table carts (customer_id int primary key, total numeric(10, 2) not null);
create table events (id bigint primary key, customer_id int not null, kind text not null, at timestamptz not null);
