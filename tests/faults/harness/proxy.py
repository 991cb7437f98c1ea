"""A loopback TCP proxy that can catch a connection at a chosen moment, stall, or go silent."""

import ctypes
import re
import socket
import struct
import sys
import threading
from contextlib import contextmanager, suppress
from enum import Enum, auto

# Text that the workload puts in its rows, so that traffic which carries writes can be told from the rest.
MARKER = "~write~"
# The same, for idempotency keys.
KEY_MARKER = "~key~"
POSTGRES_COMMITTED = b"C\0\0\0\x0bCOMMIT\0"
POSTGRES_IDLE = b"Z\0\0\0\x05I"
# A COMMIT is a simple query, or is parsed under a name. That name may be empty, and later requests may bind it again.
COMMIT_QUERY = re.compile(rb"Q\0\0\0.(?i:commit);?\0", re.DOTALL)
COMMIT_PARSE = re.compile(rb"P\0\0\0.([^\0]*)\0(?i:commit);?\0", re.DOTALL)
BIND = re.compile(rb"B\0\0\0.\0([^\0]+)\0", re.DOTALL)
CATCH_SECONDS = 60
SO_ATTACH_FILTER, SO_DETACH_FILTER, BPF_RETURN = 26, 27, 0x06


class Moment(Enum):
    BEFORE_WRITES = auto()  # The server has not yet seen a request that carries writes.
    BEFORE_COMMIT = auto()  # It has run the writes, and not yet seen their COMMIT.
    BEFORE_REPLY = auto()  # It has kept the writes, and the client has not yet heard so.


class Trap:
    """Catches one connection of the proxies that share it."""

    def __init__(self):
        self._lock = threading.Lock()
        self._moment, self._carrying = None, MARKER

    @contextmanager
    def catch(self, moment, meanwhile=lambda: None, carrying=MARKER):
        """Yield the next connection to reach `moment` while `carrying` that text. It is held until the block ends."""
        self._sprung, self._released = threading.Event(), threading.Event()
        self._carrying, self._moment = carrying, moment
        try:
            meanwhile()
            assert self._sprung.wait(CATCH_SECONDS), f"no connection reached {moment.name}"
            yield self._caught
        finally:
            self._moment = None
            self._released.set()

    def reach(self, moment, connection):
        with self._lock:
            if moment != self._moment or self._carrying.encode() not in connection.last_writes:
                return
            self._moment, self._caught, released = None, connection, self._released
            self._sprung.set()
        released.wait()


class Connection:
    def __init__(self, proxy, client, server):
        self.proxy, self._client, self._server = proxy, client, server
        self._carries_writes = self._silent = self._abandoned = False
        self._commit_names = set()
        self.last_writes = b""  # The last request that carried writes.
        self.server_side_port = server.getsockname()[1]  # PostgreSQL shows it as `client_port`.

    def start(self):
        for end in (self._client, self._server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _spawn(self._pump, self._client, self._server, self._on_request)
        _spawn(self._pump, self._server, self._client, self._on_reply)

    def cut(self):
        for end in (self._client, self._server):
            with suppress(OSError):
                if self._silent and sys.platform == "linux":
                    end.setsockopt(socket.SOL_SOCKET, SO_DETACH_FILTER, 0)
                end.shutdown(socket.SHUT_RDWR)
            end.close()
        self.proxy.connections.discard(self)

    def cut_client(self):
        """Hang up on the client alone. The server still gets the request that was caught."""
        self._abandoned = True
        with suppress(OSError):
            self._client.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """Leave both peers with a half-open connection: no data, no acknowledgement and no hang-up."""
        self._silent = True
        for end in (self._client, self._server):
            with suppress(OSError):
                _drop_all_packets(end)

    def _pump(self, source, target, inspect):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                inspect(data)
                self.proxy.flowing.wait()
                if not self._silent:
                    target.sendall(data)
        if not self._silent and not (self._abandoned and source is self._client):
            self.cut()

    def _on_request(self, data):
        if MARKER.encode() in data:
            self._carries_writes = True
            self.last_writes = data
            self.proxy.trap.reach(Moment.BEFORE_WRITES, self)
        if self.proxy.protocol == "postgres" and self._note_commit(data) and self._carries_writes:
            self.proxy.trap.reach(Moment.BEFORE_COMMIT, self)

    def _note_commit(self, request):
        """Whether the request holds a COMMIT. It remembers the names under which one is prepared."""
        parsed = COMMIT_PARSE.findall(request)
        self._commit_names.update(parsed)
        return bool(parsed or COMMIT_QUERY.search(request) or self._commit_names.intersection(BIND.findall(request)))

    def _on_reply(self, data):
        if not self._carries_writes:
            return
        if self.proxy.protocol == "redis":
            over, kept = True, not data.startswith(b"-")
        else:
            over = POSTGRES_COMMITTED in data or data.endswith(POSTGRES_IDLE)
            kept = over and b"ROLLBACK\0" not in data and b"SERROR\0" not in data
        self._carries_writes = not over
        if kept:
            self.proxy.trap.reach(Moment.BEFORE_REPLY, self)


class Proxy:
    """Forwards its own `port` to `target_port`, which may change. `protocol` is "redis" or "postgres".

    While `target_port` is None it hangs up on new clients.
    """

    def __init__(self, protocol, target_port, trap=None):
        self.protocol, self.target_port, self.trap = protocol, target_port, trap or Trap()
        self.connections = set()
        self.flowing = threading.Event()
        self.flowing.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        _spawn(self._accept)

    @contextmanager
    def stalled(self):
        """Delay all bytes until the block ends."""
        self.flowing.clear()
        try:
            yield
        finally:
            self.flowing.set()

    def hang_up(self):
        """On every client, until `target_port` is set again."""
        self.target_port = None
        for connection in list(self.connections):
            connection.cut()

    def silence(self):
        """Make the present connections half-open, and return them. New ones work."""
        connections = list(self.connections)
        for connection in connections:
            connection.silence()
        return connections

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for connection in list(self.connections):
            connection.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._connect(self._listener.accept()[0])

    def _connect(self, client):
        if (port := self.target_port) is None:
            client.close()
            return
        try:
            server = socket.create_connection(("127.0.0.1", port))
        except OSError:
            client.close()
            return
        connection = Connection(self, client, server)
        self.connections.add(connection)
        connection.start()


def _spawn(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def _drop_all_packets(end):
    """Otherwise our kernel would answer the peer's keepalives, as a dead host's does not."""
    if sys.platform == "linux":
        keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RETURN, 0, 0, 0))
        end.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(keep_nothing)))
