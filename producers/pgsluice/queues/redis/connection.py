"""One connection to the Redis primary.

redis-py opens it, and from then on the socket is driven here. redis-py's clients would hide what matters: whether
a command may have run, and which connection WAIT covers. They also bound each read instead of the whole exchange.
"""

import hashlib
import ssl
import time
from importlib.resources import files
from typing import Any

import hiredis

from pgsluice.errors import QueueUnavailable
from pgsluice.queues.deadline import Deadline, Opener, TimedOut
from pgsluice.queues.redis.address import RedisAddress
from pgsluice.queues.redis.primary import Info, Primary, PrimaryFinder

Command = tuple[bytes | str | int, ...]

# A connection used this recently is not worth a system call to see whether it has been closed.
FRESH_SECONDS = 0.001
READ_BYTES = 64 << 10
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
        self._opener = Opener(PrimaryFinder(address, self.prefix).connect)
        self._wire: _Wire | None = None
        self.info: Info = {}
        """The server's INFO when this connection was opened."""

    async def open(self, deadline: Deadline) -> None:
        """Make sure of a connection. Raises QueueUnavailable, with nothing written."""
        if self._wire is not None and self._wire.is_alive():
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
        # The wire is put back only after its last reply, so whatever interrupts us, nobody reads a stale one.
        wire, self._wire = self._wire, None
        if wire is None:
            raise NoReply("the connection is closed")
        try:
            replies = await wire.exchange(commands, deadline)
            error = next((reply for reply in replies if type(reply) is ErrorReply), None)
            if error is None or error.code == "NOSCRIPT":
                self._wire = wire
        finally:
            if self._wire is None:
                wire.close()
        if error:
            raise error
        return replies

    async def run(self, deadline: Deadline, script: Script, *args: Any) -> Any:
        key = self.prefix + "queue"
        try:
            return (await self.execute(deadline, ("EVALSHA", script.sha, b"1", key, *args)))[0]
        except ErrorReply as error:
            if error.code != "NOSCRIPT":
                raise
        return (await self.execute(deadline, ("EVAL", script.source, b"1", key, *args)))[0]

    async def setting(self, deadline: Deadline, name: str) -> str | None:
        """None where it cannot be read: managed services block CONFIG, or answer it with nothing."""
        try:
            [reply] = await self.execute(deadline, ("CONFIG", "GET", name))
        except ErrorReply:
            await self.open(deadline)
            return None
        return str(reply[1].decode()) if reply else None

    def close(self) -> None:
        self._opener.abandon()
        self._drop()

    def _drop(self) -> None:
        wire, self._wire = self._wire, None
        if wire is not None:
            wire.close()


class _Wire:
    def __init__(self, primary: Primary) -> None:
        self._owner, self._socket = primary.connection, primary.connection._sock
        self._socket.setblocking(False)
        self._reader: Any = hiredis.Reader(replyError=ErrorReply, protocolError=NoReply)
        self._buffer, self._used_at = bytearray(READ_BYTES), 0.0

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

    async def exchange(self, commands: tuple[Command, ...], deadline: Deadline) -> list[Any]:
        descriptor, replies = self._socket.fileno(), list[Any]()
        unsent = memoryview(b"".join(map(_packed, commands)))
        try:
            while unsent := unsent[self._send(unsent) :]:
                await deadline.ready(descriptor, writing=True)
            while len(replies) < len(commands):
                await deadline.ready(descriptor)
                self._receive()
                while (reply := self._reader.gets()) is not False:
                    replies.append(reply)
        except TimedOut as error:
            raise NoReply(error) from None
        self._used_at = time.monotonic()
        return replies

    def close(self) -> None:
        self._owner.disconnect()

    def _send(self, data: memoryview) -> int:
        try:
            return int(self._socket.send(data))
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
    # hiredis crashes the process if a signal handler raises while it formats an int.
    words: Any = tuple([b"%d" % word if type(word) is int else word for word in command])
    packed: bytes = hiredis.pack_command(words)
    return packed
