"""One connection to the Redis primary.

redis-py opens it, and from then on the socket is driven here. redis-py's clients would hide what matters: whether
a command may have run, and which connection WAIT covers. They also bound each read instead of the whole exchange.
"""

import hashlib
import select
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import hiredis

from pgsluice.errors import QueueUnavailable
from pgsluice.queues.deadline import Deadline, Opener, TimedOut
from pgsluice.queues.redis.address import RedisAddress
from pgsluice.queues.redis.primary import Primary, PrimaryFinder
from pgsluice.queues.redis.replicas import Info, Replicas, parse_info

Command = tuple[bytes | str | int, ...]
Words = Sequence[bytes | str]

# A connection used this recently is not worth a system call to see whether it has been closed.
FRESH_SECONDS = 0.001
READ_BYTES = 64 << 10
# Most replies come within this time, so a blocking caller waits that long before it looks at its deadline.
QUICK_MILLISECONDS = 5
# While it waits for replicas, it looks this often whether one of them has gone.
WAIT_MILLISECONDS = 100
_pack: Callable[[Any], bytes] = hiredis.pack_command
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class RedisFailure(Exception):
    """A command did not succeed."""


class ErrorReply(RedisFailure):
    """Redis answered with an error."""

    @property
    def code(self) -> str:
        return str(self).partition(" ")[0]


class NoReply(RedisFailure):
    """The connection broke or fell silent, so the command may have run."""


class Script:
    """A Lua file, with `keys.lua` and any other shared files put after its first line of flags."""

    def __init__(self, package: str, filename: str, *shared: str) -> None:
        flags, _, code = files(package).joinpath(filename).read_text("utf-8").partition("\n")
        preludes = [files(__package__).joinpath("keys.lua"), *map(files(package).joinpath, shared)]
        self.source = "\n".join([flags, *(prelude.read_text("utf-8") for prelude in preludes), code])
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


class RedisConnection:
    def __init__(self, address: RedisAddress, name: str) -> None:
        self.address, self.prefix = address, f"{{{name}}}:"
        self._queue_key = self.prefix + "queue"
        self._opener = Opener(PrimaryFinder(address, self.prefix).connect)
        self._wire: _Wire | None = None
        self.info: Info = {}
        """The server's INFO when this connection was opened."""

    async def open(self, deadline: Deadline) -> None:
        """Make sure of a connection. Raises QueueUnavailable, with nothing written."""
        if (wire := self._wire) is not None and wire.is_alive():
            return
        self._drop()
        try:
            primary = await self._opener.open(deadline)
        except TimedOut as error:
            raise QueueUnavailable(f"Redis at {self.address} cannot be reached: {error}") from None
        self.info = primary.info
        self._wire = _Wire(primary)

    async def execute(self, deadline: Deadline, *commands: Command) -> list[Any]:
        """Send commands in one round trip. A failure closes the connection, so that `open` looks afresh."""
        return await self._exchange(b"".join(map(_packed, commands)), len(commands), deadline)

    async def run(self, deadline: Deadline, script: Script, *args: Any) -> Any:
        return await self.run_with_words(deadline, script, _words(args))

    async def run_with_words(self, deadline: Deadline, script: Script, words: Words) -> Any:
        """For a caller on the path of every write, which has formatted its numbers itself."""
        try:
            request = _pack((b"EVALSHA", script.sha, b"1", self._queue_key, *words))
            return (await self._exchange(request, 1, deadline))[0]
        except ErrorReply as error:
            if error.code != "NOSCRIPT":
                raise
        return (await self._exchange(_pack((b"EVAL", script.source, b"1", self._queue_key, *words)), 1, deadline))[0]

    async def setting(self, deadline: Deadline, name: str) -> str | None:
        """None where it cannot be read: managed services block CONFIG, or answer it with nothing."""
        try:
            [reply] = await self.execute(deadline, ("CONFIG", "GET", name))
        except ErrorReply:
            await self.open(deadline)
            return None
        return str(reply[1].decode()) if reply else None

    async def confirm_replicas(self, deadline: Deadline, at_least: int = 0) -> None:
        """Wait until the replicas have all that was written here. Raises RedisFailure, and closes the connection.

        `replicas.py` says which replicas those are under Sentinel.
        """
        known = Replicas.of(self.info) if self.address.waits_for_every_replica else None
        wanted = max(at_least, len(known.keeping_up) if known else 0)
        commands: list[Command] = [("WAIT", wanted, WAIT_MILLISECONDS)]
        if known:
            commands.append(("INFO", "stats", "replication"))
        patient_until = time.monotonic() + deadline.seconds_for_a_reply / 2
        while True:
            count, *info = await self.execute(deadline, *commands)
            if known and Replicas.of(parse_info(*info)) != known:
                problem = "its replicas have changed, as they do in a failover"
            elif count >= wanted:
                return
            elif time.monotonic() < patient_until:
                continue
            else:
                problem = f"only {count} of {wanted} Redis replicas confirmed it"
            self._drop()
            raise RedisFailure(problem)

    def close(self) -> None:
        self._opener.abandon()
        self._drop()

    async def _exchange(self, request: bytes, count: int, deadline: Deadline) -> list[Any]:
        # The wire is put back only after its last reply, so whatever interrupts us, nobody reads a stale one.
        wire, self._wire = self._wire, None
        if wire is None:
            raise NoReply("the connection is closed")
        try:
            replies = await wire.exchange(request, count, deadline)
            errors = ErrorReply in map(type, replies) and [each for each in replies if type(each) is ErrorReply]
            if not errors or errors[0].code == "NOSCRIPT":
                self._wire = wire
        finally:
            if self._wire is None:
                wire.close()
        if errors:
            raise errors[0]
        return replies

    def _drop(self) -> None:
        wire, self._wire = self._wire, None
        if wire is not None:
            wire.close()


class _Wire:
    def __init__(self, primary: Primary) -> None:
        self._owner = primary.connection
        self._socket: socket.socket = primary.connection._sock
        self._socket.setblocking(False)
        self._reader: Any = hiredis.Reader(replyError=ErrorReply, protocolError=NoReply)
        self._buffer, self._used_at = bytearray(READ_BYTES), 0.0
        self._poll = select.poll() if hasattr(select, "poll") else None  # Only Windows lacks it.
        if self._poll:
            self._poll.register(self._socket, select.POLLIN)

    def is_alive(self) -> bool:
        """An idle connection with something to read has been told goodbye."""
        if time.monotonic() - self._used_at < FRESH_SECONDS:
            return True
        try:
            self._socket.recv(1)
        except _NOT_NOW:
            return True
        except OSError:
            pass
        return False

    async def exchange(self, request: bytes, count: int, deadline: Deadline) -> list[Any]:
        replies: list[Any] = []
        try:
            sent = self._send(request)
            while sent < len(request):
                await deadline.ready(self._socket.fileno(), writing=True)
                sent += self._send(memoryview(request)[sent:])
            is_ready = deadline.runtime.blocking and self._poll and self._poll.poll(QUICK_MILLISECONDS)
            while len(replies) < count:
                if not is_ready:
                    await deadline.ready(self._socket.fileno())
                self._receive()
                is_ready = False
                while len(replies) < count and (reply := self._reader.gets()) is not False:
                    replies.append(reply)
        except TimedOut as error:
            raise NoReply(error) from None
        self._used_at = time.monotonic()
        return replies

    def close(self) -> None:
        self._owner.disconnect()

    def _send(self, data: bytes | memoryview) -> int:
        try:
            return self._socket.send(data)
        except _NOT_NOW:
            return 0
        except OSError as error:
            raise _lost(error) from None

    def _receive(self) -> None:
        """Take what has arrived, up to a megabyte, so that other tasks get their turn."""
        for _ in range(16):
            try:
                count = self._socket.recv_into(self._buffer)
            except _NOT_NOW:
                return
            except OSError as error:
                raise _lost(error) from None
            if not count:
                raise NoReply("it closed the connection")
            self._reader.feed(self._buffer, 0, count)
            if count < READ_BYTES:
                return


def _lost(error: OSError) -> Exception:
    # The system's errors have a number. One without is a signal handler's TimeoutError, and belongs to the caller.
    return NoReply(error) if error.errno else error


def _packed(command: Command) -> bytes:
    return _pack(tuple(_words(command)))


def _words(command: Command) -> Words:
    # hiredis crashes the process if a signal handler raises while it formats an int.
    return [b"%d" % word if isinstance(word, int) else word for word in command]
