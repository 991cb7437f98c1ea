"""One connection to the Redis primary that holds an installation's keys.

All of those keys share a hash slot, so Sentinel and Cluster both come down to finding one node. redis-py's
clients would hide what matters here: whether a command may have run, and which connection WAIT covers.
"""

import hashlib
import time
from importlib.resources import files
from typing import Any

import hiredis
import redis
import redis.asyncio
from redis.crc import key_slot
from redis.exceptions import AuthenticationError, NoPermissionError, NoScriptError, RedisError, ResponseError

from pgsluice.errors import QueueUnavailable
from pgsluice.queues import Unusable
from pgsluice.queues.redis.address import Node, RedisAddress
from pgsluice.queues.runtime import Runtime

Command = tuple[Any, ...]
Info = dict[str, str]

# A connection used this recently is not worth a system call to see whether it has been closed.
FRESH_SECONDS = 0.001


class Script:
    """A Lua file, with `keys.lua` and any other shared files put after its first line of flags."""

    def __init__(self, package: str, filename: str, *shared: str) -> None:
        flags, _, code = files(package).joinpath(filename).read_text("utf-8").partition("\n")
        preludes = [files(__package__).joinpath("keys.lua"), *map(files(package).joinpath, shared)]
        self.source = "\n".join([flags, *(prelude.read_text("utf-8") for prelude in preludes), code])
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


class RedisConnection:
    def __init__(self, address: RedisAddress, name: str, runtime: Runtime, timeout: float) -> None:
        self.address, self.prefix, self._runtime = address, f"{{{name}}}:", runtime
        self._timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        self._nodes: list[Node | None] = [*address.nodes] or [None]
        self._connection: Any = None
        self._used_at = 0.0
        self.info: Info = {}
        """The server's INFO when this connection was opened."""

    async def open(self) -> bool:
        """Make sure of a connection; true if it is new. Nothing has been written when this raises."""
        if self._connection is not None and (time.monotonic() - self._used_at < FRESH_SECONDS or await self._alive()):
            return False
        await self.close()
        for node in list(self._nodes):
            try:
                await self._open_through(node)
                return True
            except BaseException as error:
                await self.close()
                if isinstance(error, AuthenticationError | NoPermissionError):
                    raise Unusable(f"Redis at {self.address} refused this user: {error}") from None
                if not isinstance(error, RedisError | OSError):
                    raise
                self._nodes.append(self._nodes.pop(0))
                failure = error
        raise QueueUnavailable(f"Redis at {self.address} cannot be reached: {failure}")

    async def execute(self, *commands: Command) -> list[Any]:
        """Send commands in one round trip. A failure closes the connection, so the next use looks afresh."""
        connection, result = self._connection, self._runtime.result
        try:
            await result(connection.send_packed_command(list(map(hiredis.pack_command, commands)), False))
            replies = [await result(connection.read_response()) for _ in commands]
        except BaseException as error:
            if not (isinstance(error, NoScriptError) and len(commands) == 1):
                await self.close()
            raise
        self._used_at = time.monotonic()
        return replies

    async def run(self, script: Script, *args: Any) -> Any:
        key = self.prefix + "queue"
        try:
            return (await self.execute(("EVALSHA", script.sha, 1, key, *args)))[0]
        except NoScriptError:
            return (await self.execute(("EVAL", script.source, 1, key, *args)))[0]

    async def read_info(self) -> Info:
        [text] = await self.execute(("INFO", "server", "memory", "persistence", "replication", "cluster"))
        self.info = dict(line.split(":", 1) for line in text.decode(errors="replace").splitlines() if ":" in line)
        return self.info

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            options = {} if self._runtime.blocking else {"nowait": True}
            await self._runtime.result(connection.disconnect(**options))

    async def _alive(self) -> bool:
        try:
            return not await self._runtime.result(self._connection.can_read())
        except RedisError:
            return False

    async def _open_through(self, node: Node | None) -> None:
        if self.address.sentinel_service:
            node = await self._ask_sentinel(node)
        await self._connect(node, self.address.options)
        if (await self.read_info()).get("cluster_enabled") == "1" and node is not None:
            owner = await self._ask_cluster(node)
            if owner != node:
                await self._connect(owner, self.address.options)
                await self.read_info()
        if self.info.get("role") != "master":
            raise ResponseError("it is a replica")

    async def _ask_sentinel(self, node: Node | None) -> Node:
        tls = {name: value for name, value in self.address.options.items() if name.startswith("ssl_")}
        await self._connect(node, tls | self.address.sentinel_options)
        [found] = await self.execute(("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.address.sentinel_service))
        if not found:
            raise ResponseError(f"Sentinel knows no service {self.address.sentinel_service!r}")
        return found[0].decode(), int(found[1])

    async def _ask_cluster(self, asked: Node) -> Node:
        [ranges] = await self.execute(("CLUSTER", "SLOTS"))
        slot = key_slot(self.prefix.encode())
        for low, high, *servers in ranges:
            if low <= slot <= high:
                # A node that does not know its own address leaves it empty.
                nodes = [(host.decode() if host else asked[0], port) for host, port, *_ in servers]
                self._nodes += [node for node in nodes if node not in self._nodes]
                return nodes[0]
        raise ResponseError(f"no node serves hash slot {slot}")

    async def _connect(self, node: Node | None, options: dict[str, Any]) -> None:
        await self.close()
        module: Any = redis.connection if self._runtime.blocking else redis.asyncio.connection
        options = self._timeouts | options | {"protocol": 2, "driver_info": None}
        if node is None:
            self._connection = module.UnixDomainSocketConnection(**options)
        else:
            kind = module.SSLConnection if self.address.tls else module.Connection
            self._connection = kind(host=node[0], port=node[1], **({"socket_keepalive": True} | options))
        await self._runtime.result(self._connection.connect())
