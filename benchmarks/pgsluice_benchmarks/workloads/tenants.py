"""Inserts of a thousand tenants in turn, into a table whose row-level security reads the tenant from a setting."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pgsluice import Producer
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.workloads.readings import Readings, Row

TENANTS = 1000


@dataclass(frozen=True)
class Tenants(Readings):
    def create(self, scratch: Scratch) -> None:
        super().create(scratch)
        scratch.connection.execute(
            f"""alter table {scratch.schema}.readings add tenant integer not null,
                    enable row level security, force row level security;
                create policy own on {scratch.schema}.readings
                    using (tenant = current_setting('app.tenant')::integer)"""
        )

    def writes(self, part: int = 0, parts: int = 1) -> Iterator[Row]:
        return (row | {"tenant": row["id"] % TENANTS} for row in super().writes(part, parts))

    def send(self, db: Producer, schema: str, writes: Iterable[Row]) -> None:
        with db.buffered() as buffer:
            for row in writes:
                buffer.with_settings({"app.tenant": row["tenant"]}).insert(f"{schema}.readings", row)

    def check(self, scratch: Scratch) -> int:
        table = f"{scratch.schema}.readings"
        scratch.expect("whether the policy applied", f"select row_security_active('{table}')", (1,))
        scratch.connection.execute(f"alter table {table} disable row level security")
        return super().check(scratch)
