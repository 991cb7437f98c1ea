"""How each peer is given a backlog, and started."""

import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pgsluice_benchmarks.baselines import ON_CONFLICT
from pgsluice_benchmarks.errors import BenchError
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.workloads.readings import Readings

COLUMNS = ["id", "n", "value", "label", "at"]


@dataclass(frozen=True)
class Job:
    scratch: Scratch
    workload: Readings
    stream: str
    environment: Path
    folder: Path


@dataclass(frozen=True)
class Launch:
    command: list[str | Path]
    variables: dict[str, str]


Setup = Callable[[Job], Launch]


def faststream(job: Job) -> Launch:
    insert = f"insert into {job.scratch.schema}.readings values ({', '.join(f'%({c})s' for c in COLUMNS)})"
    variables = {
        "DATABASE_URL": job.scratch.address.database_url,
        "REDIS_URL": job.scratch.address.queue_url,
        "STREAM": job.stream,
        "QUERY": f"{insert} {ON_CONFLICT}" if job.workload.operation == "upsert" else insert,
    }
    script = [str(job.environment / "bin/python"), str(Path(__file__).with_name("faststream_app.py"))]
    rows = b"\n".join(map(msgspec.json.encode, job.workload.writes()))
    done = subprocess.run([*script, "publish"], input=rows, env=os.environ | variables, capture_output=True)
    if done.returncode:
        raise peer_failure("FastStream", done.stderr)
    return Launch([*script, "consume"], variables)


def datayoga(job: Job) -> Launch:
    """Its `relational.write` block upserts the records whose opcode field says so."""
    upsert = job.workload.operation == "upsert"
    with job.scratch.servers.connect_to_redis() as client, client.pipeline(transaction=False) as pipeline:
        for row in job.workload.writes():
            pipeline.xadd(job.stream, {"message": msgspec.json.encode(row | {"op": "u"} if upsert else row)})
        pipeline.execute()
    # Without `snapshot`, its blocking read of the emptied stream holds up its own last batches for 10 s.
    read = {"connection": "queue", "stream_name": job.stream, "snapshot": True}
    write: dict[str, object] = {"connection": "database", "schema": job.scratch.schema, "table": "readings"}
    if upsert:
        write |= {"opcode_field": "op", "keys": COLUMNS[:1], "mapping": COLUMNS[1:]}
    steps = {
        "input": {"uses": "redis.read_stream", "with": read},
        "steps": [{"uses": "relational.write", "with": write}],
    }
    # JSON is YAML.
    (job.folder / "jobs").mkdir()
    (job.folder / "jobs/drain.dy.yaml").write_text(json.dumps(steps))
    (job.folder / "connections.dy.yaml").write_text(json.dumps(_datayoga_connections(job.scratch)))
    # At its default level it logs every message that it acknowledges.
    arguments = ["run", "drain", "--dir", str(job.folder), "--loglevel", "WARN"]
    return Launch([job.environment / "bin/datayoga", *arguments], {})


def peer_failure(name: str, output: bytes) -> BenchError:
    last_words = " ".join(output.decode(errors="replace").strip().splitlines()[-1:])
    return BenchError(f"{name} failed (install benchmarks/peers.txt in its environment): {last_words}")


def _datayoga_connections(scratch: Scratch) -> dict[str, object]:
    with scratch.servers.connect_to_redis() as client:
        port = int(client.config_get("port")["port"])
    database = scratch.connection.info
    return {
        "queue": {"type": "redis", "host": "127.0.0.1", "port": port},
        "database": {
            "type": "postgresql",
            "host": database.host,
            "port": database.port,
            "database": database.dbname,
            "user": database.user,
        },
    }
