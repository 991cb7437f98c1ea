"""What a Redis queue URL says. No I/O."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.connection import parse_url

from pgsluice.errors import InvalidSetting

Node = tuple[str, int]

_OPTIONS = re.compile(
    r"db|path|username|password|client_name|socket_timeout|socket_connect_timeout|socket_keepalive|ssl_\w+"
)


@dataclass(frozen=True, repr=False)
class RedisAddress:
    nodes: tuple[Node, ...]
    """Where to start looking for the primary. Empty for a Unix socket."""
    tls: bool
    options: dict[str, Any]
    """Arguments for redis-py's connection."""
    sentinel_service: str | None
    sentinel_options: dict[str, Any]
    replicas: int
    """How many replicas must have each write."""
    waits_for_every_replica: bool
    """So must every replica that Sentinel may promote."""
    unchecked: frozenset[str]
    """The checks that the URL waives: "durability", "eviction", or both."""

    @classmethod
    def parse(cls, url: str) -> "RedisAddress":
        try:
            return cls._parse(url.strip())
        except ValueError as error:
            # The URL is left out of the message, and the cause too, since they may hold a password.
            reason = error if isinstance(error, InvalidSetting) else "it is malformed; percent-encode a password"
            raise InvalidSetting(f"the queue URL cannot be used: {reason}") from None

    @classmethod
    def _parse(cls, url: str) -> "RedisAddress":
        if not (match := re.match(r"(?i)(rediss?|unix)(\+sentinel)?://([^/?#]*@)?([^/?#]*)([^?#]*)(.*)", url)):
            raise InvalidSetting("it must start with redis://, rediss://, redis+sentinel://, unix:// or postgresql://")
        scheme, sentinel, credentials, hosts, path, query = (part or "" for part in match.groups())
        scheme, service = scheme.lower(), None
        if sentinel:
            service, _, path = path[1:].partition("/")
            if not service:
                raise InvalidSetting("name the service, as in redis+sentinel://host:26379/mymaster")
        if scheme != "unix" and not re.fullmatch(r"/?\d*", path):
            raise InvalidSetting("its path must be a database number, as in redis://localhost:6379/0")
        options = parse_url(f"{scheme}://{credentials}/{path.lstrip('/')}{query}")  # type: ignore[no-untyped-call]
        options.pop("connection_class", None)
        replicas = int(options.pop("replicas")) if "replicas" in options else None
        waivers = {check: options.pop(check) for check in ("durability", "eviction") if check in options}
        sentinel_options = {
            name: options.pop(f"sentinel_{name}") for name in ("username", "password") if f"sentinel_{name}" in options
        }
        if unknown := [name for name in options if not _OPTIONS.fullmatch(name)]:
            raise InvalidSetting(f"it has the unknown option {unknown[0]!r}")
        if set(waivers.values()) - {"unchecked"}:
            raise InvalidSetting('`durability` and `eviction` can only be "unchecked"')
        if replicas is not None and replicas < 0:
            raise InvalidSetting("`replicas` cannot be negative")
        if scheme != "rediss" and any(name.startswith("ssl_") for name in options):
            raise InvalidSetting("ssl_ options need rediss://")
        if scheme == "rediss" and options.get("ssl_cert_reqs") != "none":
            options.setdefault("ssl_check_hostname", True)  # Before 6.0, redis-py does not by default.
        nodes = () if scheme == "unix" else tuple(_node(host, 26379 if sentinel else 6379) for host in hosts.split(","))
        service = service and unquote(service)
        waits = replicas or 0, bool(sentinel) and replicas != 0
        return cls(nodes, scheme == "rediss", options, service, sentinel_options, *waits, frozenset(waivers))

    def __str__(self) -> str:
        return ",".join(f"{host}:{port}" for host, port in self.nodes) or self.options["path"]


def _node(text: str, default_port: int) -> Node:
    parts = urlsplit(f"//{text}")
    return parts.hostname or "localhost", parts.port or default_port
