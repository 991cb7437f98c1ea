"""Stands between the service and its database, and counts the round trips on the wire."""

import socket
import threading
from contextlib import suppress


class Relay:
    """Use it in a `with` block. `url` leads through it to the stack's database."""

    def __init__(self, stack):
        self._target, self._listener = stack.postgres.port, socket.create_server(("127.0.0.1", 0))
        self.url = stack.database_url.replace(f":{self._target}/", f":{self._listener.getsockname()[1]}/")
        self._links = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for each in [self._listener, *(end for link in self._links for end in link.ends)]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    @property
    def trips(self):
        """The heartbeat's connection is left out, since it keeps its own time."""
        return sum(link.trips for link in self._links if not link.is_heartbeat)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._links.append(_Link(client, socket.create_connection(("127.0.0.1", self._target))))


class _Link:
    def __init__(self, client, server):
        self.ends, self.trips, self.is_heartbeat, self._client_spoke_last = (client, server), 0, False, False
        for source, target in [(client, server), (server, client)]:
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=(source, target, source is client), daemon=True).start()

    def _pump(self, source, target, is_client):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                self.is_heartbeat |= is_client and b".lease set renewed_at" in data
                if is_client and not self._client_spoke_last:
                    self.trips += 1
                self._client_spoke_last = is_client
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
