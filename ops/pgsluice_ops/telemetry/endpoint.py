"""Serves /metrics, /livez and /readyz from threads, so that a probe is answered while the service is busy."""

import logging
import re
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

import anyio
from prometheus_client import CollectorRegistry, MetricsHandler

from pgsluice_coordinator.service import Service
from pgsluice_ops.errors import CommandError
from pgsluice_ops.text import printable, without_passwords

log = logging.getLogger("pgsluice")

DEFAULT_ADDRESS = "127.0.0.1:9737"
# The heartbeat runs every few seconds even when the database hangs. A restart is the cure only for a stuck loop.
STALLED_SECONDS = 120.0
RETRY_BIND_SECONDS = 2.0
# Also how long stopping the endpoint can take.
ACCEPT_POLL_SECONDS = 0.1


def parse_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^\s:/\[\]]+)):([0-9]{1,5})", text.strip())
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise CommandError(f"{text!r} is not a metrics address: use host:port, such as 0.0.0.0:9737, or off")
    return match[1] or match[2], int(match[3])


def probe(path: str, trouble: str | None, silent_seconds: float) -> tuple[int, str]:
    if path not in ("/livez", "/readyz"):
        return 404, "try /metrics, /livez or /readyz"
    if silent_seconds > STALLED_SECONDS:
        return 503, f"the service has been stalled for {silent_seconds:.0f} s"
    return (503, printable(without_passwords(trouble))) if trouble and path == "/readyz" else (200, "ok")


class Endpoint(ExitStack):
    def __init__(self, service: Service, registry: CollectorRegistry) -> None:
        super().__init__()
        self._service, self._registry = service, registry

    def listen(self, address: str) -> None:
        try:
            self.enter_context(_running(_Server(parse_address(address), self._service, self._registry)))
        except (OSError, UnicodeError) as error:
            raise CommandError(
                f"cannot serve metrics on {address}: {getattr(error, 'strerror', error)}; "
                "choose another --metrics-address, or off"
            ) from None
        log.info("metrics and probes are on http://%s", address)

    async def listen_once_free(self, address: str) -> None:
        """For a standby on the leader's host, which takes over the address when it takes over the work."""
        for attempt in count():
            try:
                return self.listen(address)
            except CommandError as error:
                log.log(logging.DEBUG if attempt else logging.WARNING, "%s; going on, and trying again", error)
            await anyio.sleep(RETRY_BIND_SECONDS)
        return None


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: tuple[str, int], service: Service, registry: CollectorRegistry) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, type("Handler", (_Handler,), {"registry": registry, "service": service}))

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A client that has gone away is no news.
            log.exception("a request for metrics failed")


class _Handler(MetricsHandler):
    service: Service
    timeout = 10

    def do_GET(self) -> None:
        if (path := self.path.partition("?")[0]) == "/metrics":
            return super().do_GET()
        code, text = probe(path, self.service.trouble, time.monotonic() - self.service.beat_at)
        self.send_response(code)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())
        return None


@contextmanager
def _running(server: _Server) -> Iterator[None]:
    with server:
        threading.Thread(target=server.serve_forever, args=[ACCEPT_POLL_SECONDS], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
