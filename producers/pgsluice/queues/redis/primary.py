"""Finds the Redis primary that holds an installation's keys, and connects to it. It blocks, so it runs on a thread.

All of those keys share a hash slot, so Sentinel and Cluster both come down to finding one node.
"""

import inspect
from typing import Any, NamedTuple

import redis
from redis.crc import key_slot
from redis.exceptions import AuthenticationError, NoPermissionError, RedisError, ResponseError

from pgsluice.errors import QueueUnavailable
from pgsluice.queues import SignInRefused
from pgsluice.queues.deadline import SILENCE_SECONDS
from pgsluice.queues.redis.address import Node, RedisAddress
from pgsluice.queues.redis.replicas import Info, Replicas, has_succeeded, may_be_promoted, parse_info

# Naming the library costs a round trip, and needs a permission. redis-py has had two ways to leave it out.
_ANONYMOUS: dict[str, Any] = (
    {"driver_info": None}
    if "driver_info" in inspect.signature(redis.connection.AbstractConnection).parameters
    else {"lib_name": None, "lib_version": None}
)


class Primary(NamedTuple):
    connection: Any
    """redis-py's, which has done the TLS handshake, signed in and selected the database."""
    info: Info


class PrimaryFinder:
    def __init__(self, address: RedisAddress, prefix: str) -> None:
        self._address, self._slot = address, key_slot(prefix.encode())
        self._nodes: list[Node | None] = [*address.nodes] or [None]
        """A node that fails goes to the back. A Cluster adds the other nodes that serve our slot."""
        self._silence_seconds = SILENCE_SECONDS

    def connect(self, silence_seconds: float) -> Primary:
        """Raises QueueUnavailable."""
        self._silence_seconds = silence_seconds
        for node in list(self._nodes):
            try:
                return self._connect_through(node)
            except (AuthenticationError, NoPermissionError) as error:
                raise SignInRefused(f"Redis at {self._address} refused this user: {error}") from None
            except (RedisError, OSError) as error:
                self._nodes = [*self._nodes[1:], self._nodes[0]]
                failure = str(error)
        raise QueueUnavailable(f"Redis at {self._address} cannot be reached: {failure}")

    def _connect_through(self, node: Node | None) -> Primary:
        node, candidates = self._ask_sentinel(node) if self._address.sentinel_service else (node, [])
        primary = self._greet(node)
        in_cluster = primary.info.get("cluster_enabled") == "1"
        if in_cluster and node is not None and (owner := self._ask_cluster(primary.connection, node)) != node:
            primary.connection.disconnect()
            primary = self._greet(owner)
        if problem := self._why_unfit(primary.info, candidates):
            primary.connection.disconnect()
            raise ResponseError(problem)
        return primary

    def _why_unfit(self, info: Info, candidates: list[Node]) -> str | None:
        """`candidates` are the replicas that Sentinel may promote."""
        if info.get("role") != "master":
            return "it is a replica"
        if info.get("loading") == "1":  # Until that is done, it also says that it has no append-only file.
            return "it is loading its data"
        absent = [node for node in candidates if node not in Replicas.of(info).keeping_up]
        return "it is failing over" if any(self._has_taken_over(node, info) for node in absent) else None

    def _has_taken_over(self, node: Node, primary: Info) -> bool:
        try:
            replica = self._greet(node)
        except (RedisError, OSError):
            return False
        replica.connection.disconnect()
        return has_succeeded(replica.info, primary)

    def _greet(self, node: Node | None) -> Primary:
        connection = self._connection(node, self._address.options)
        return Primary(connection, parse_info(_ask(connection, "INFO")))

    def _ask_sentinel(self, node: Node | None) -> tuple[Node, list[Node]]:
        """Returns the primary, and the replicas that must be waited for."""
        address, service = self._address, self._address.sentinel_service
        tls = {name: value for name, value in address.options.items() if name.startswith("ssl_")}
        sentinel = self._connection(node, tls | address.sentinel_options)
        # The replicas come first. After a failover in between, they would no longer include the new primary.
        listed = _ask(sentinel, "SENTINEL", "REPLICAS", service) if address.waits_for_every_replica else []
        found = _ask(sentinel, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
        sentinel.disconnect()
        if not found:
            raise ResponseError(f"Sentinel knows no service {service!r}")
        words = [list(map(bytes.decode, each)) for each in listed]
        replicas = [dict(zip(each[::2], each[1::2], strict=True)) for each in words]
        candidates = [(each["ip"], int(each["port"])) for each in replicas if may_be_promoted(each)]
        return (found[0].decode(), int(found[1])), candidates

    def _ask_cluster(self, connection: Any, asked: Node) -> Node:
        for low, high, *servers in _ask(connection, "CLUSTER", "SLOTS"):
            if low <= self._slot <= high:
                # A node that does not know its own address leaves it empty.
                nodes = [(host.decode() if host else asked[0], port) for host, port, *_ in servers]
                self._nodes += [node for node in nodes if node not in self._nodes]
                return nodes[0]
        raise ResponseError(f"no node serves hash slot {self._slot}")

    def _connection(self, node: Node | None, options: dict[str, Any]) -> Any:
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), self._silence_seconds)
        options = timeouts | options | {"protocol": 2} | _ANONYMOUS
        module: Any = redis.connection
        if node is None:
            return module.UnixDomainSocketConnection(**options)
        kind = module.SSLConnection if self._address.tls else module.Connection
        return kind(host=node[0], port=node[1], **({"socket_keepalive": True} | options))


def _ask(connection: Any, *command: object) -> Any:
    try:
        connection.send_command(*command)
        return connection.read_response()
    except RedisError:
        connection.disconnect()
        raise
