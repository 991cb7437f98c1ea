"""The standard table with the code that applications commonly give one: stamps, an audit trail, or a function."""

from collections.abc import Iterable
from dataclasses import dataclass

from pgsluice import Producer
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.workloads.base import NO_AUTOVACUUM
from pgsluice_benchmarks.workloads.readings import Readings, Row


@dataclass(frozen=True)
class Stamped(Readings):
    """It has a serial number, two times that default to `now()`, and a trigger that stamps one of them."""

    def create(self, scratch: Scratch) -> None:
        super().create(scratch)
        scratch.connection.execute(
            f"""alter table {scratch.schema}.readings add number bigserial,
                    add created_at timestamptz not null default now(),
                    add updated_at timestamptz not null default now();
                create function {scratch.schema}.stamp() returns trigger language plpgsql
                    as 'begin new.updated_at := now(); return new; end';
                create trigger stamp before update on {scratch.schema}.readings
                    for each row execute function {scratch.schema}.stamp()"""
        )
        scratch.connection.execute(f"vacuum analyze {scratch.schema}.readings")

    def check(self, scratch: Scratch) -> int:
        if self.operation == "insert":
            problem = "number <= lag(number) over (order by n) or created_at <= lag(created_at) over (order by n)"
        else:
            problem = "(updated_at > created_at) <> (n > 0)"
        rows = f"select {problem} as is_wrong from {scratch.schema}.readings"
        scratch.expect("rows with a wrong number or time", f"select count(*) from ({rows}) r where is_wrong", (0,))
        return super().check(scratch)


@dataclass(frozen=True)
class Audited(Readings):
    """A trigger logs each row with its transaction's id and time, so each write needs a transaction of its own."""

    def create(self, scratch: Scratch) -> None:
        super().create(scratch)
        scratch.connection.execute(
            f"""create table {scratch.schema}.audit (
                    id bigserial primary key, transaction_id bigint, at timestamptz, reading jsonb) {NO_AUTOVACUUM};
                create function {scratch.schema}.audit() returns trigger language plpgsql as 'begin
                    insert into {scratch.schema}.audit (transaction_id, at, reading)
                        values (txid_current(), now(), to_jsonb(new));
                    return null; end';
                create trigger audit after insert or update on {scratch.schema}.readings
                    for each row execute function {scratch.schema}.audit()"""
        )

    def check(self, scratch: Scratch) -> int:
        query = f"select count(*), count(distinct transaction_id) from {scratch.schema}.audit"
        scratch.expect("audit rows, and their transactions", query, (self.count, self.count))
        return super().check(scratch)


@dataclass(frozen=True)
class Called(Readings):
    """Each row is inserted by a call of a function."""

    def create(self, scratch: Scratch) -> None:
        super().create(scratch)
        scratch.connection.execute(
            f"""create function {scratch.schema}.add_reading(bigint, integer, float8, text, timestamptz) returns void
                language plpgsql as 'begin insert into {scratch.schema}.readings values ($1, $2, $3, $4, $5); end'"""
        )

    def send(self, db: Producer, schema: str, writes: Iterable[Row]) -> None:
        with db.buffered() as buffer:
            for row in writes:
                buffer.call(f"{schema}.add_reading", list(row.values()))
