"""A FastStream batch consumer that writes with psycopg's `executemany`.

A script for the peers' Python, which has no pgsluice. `publish` sends the JSON rows on standard input in
FastStream's own format, and `consume` runs until it is stopped.
"""

import asyncio
import json
import os
import sys
from typing import Any

import psycopg
from faststream import FastStream
from faststream.redis import RedisBroker, StreamSub

# A quarter faster than 1,000. Larger batches add nothing.
BATCH_RECORDS = 5000


async def publish(broker: RedisBroker, stream: str) -> None:
    client = await broker.connect()
    async with client.pipeline(transaction=False) as pipeline:
        for line in sys.stdin:
            await broker.publish(json.loads(line), stream=stream, pipeline=pipeline)
        await pipeline.execute()
    await client.xgroup_create(stream, "writers", id="0")
    await broker.stop()


async def consume(broker: RedisBroker, stream: str) -> None:
    query = os.environ["QUERY"]
    connection = await psycopg.AsyncConnection.connect(os.environ["DATABASE_URL"])

    async def write(rows: list[dict[str, Any]]) -> None:
        async with connection.transaction(), connection.cursor() as cursor:
            await cursor.executemany(query, rows)

    source = StreamSub(stream, group="writers", consumer="one", batch=True, max_records=BATCH_RECORDS)
    broker.subscriber(stream=source)(write)
    await FastStream(broker, logger=None).run()


if __name__ == "__main__":
    action = {"publish": publish, "consume": consume}[sys.argv[1]]
    # The default logger prints two lines for each batch.
    asyncio.run(action(RedisBroker(os.environ["REDIS_URL"], logger=None), os.environ["STREAM"]))
