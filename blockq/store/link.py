"""One queue's connection to Redis. It follows failovers, and names what went wrong."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import hiredis
import redis
from redis import exceptions

from blockq.protocol.errors import QueueFull, SetupError, Unavailable
from blockq.store.address import Address, Node
from blockq.store.keys import Keys
from blockq.store.sentinels import Sentinels

log = logging.getLogger(__name__)

T = TypeVar("T")
Command = Sequence[Any]

_PASSING = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.InvalidResponse,
    exceptions.ReadOnlyError,
    exceptions.ClusterDownError,
    exceptions.TryAgainError,
    exceptions.AskError,  # the slot is on the move; it ends in MOVED
)
_PASSING_REPLIES = ("BUSY ", "UNBLOCKED", "NOREPLICAS", "READONLY", "LOADING")
_REFUSALS = ("NOPERM", "can't run this command", "can't access", "unauthenticated")
_LAYOUT_SECONDS = 10.0  # between looks at a Cluster's nodes
_REPLICA_MILLISECONDS = 2000

_replicas = ContextVar("replicas", default=0)


class _NotSent(Exception):
    """No connection could be made, so the commands may go to another node."""

    def __init__(self, cause: exceptions.RedisError) -> None:
        self.cause = cause


class Link:
    """Replies are raw RESP2, as bytes and lists. Safe to share between threads."""

    def __init__(self, url: str, queue: str = "default") -> None:
        self.url, self.address = url, Address.parse(url)
        self.keys = Keys(queue)
        self.reached = False  # whether a connection has ever been made
        self._lock = threading.Lock()
        self._sentinels = Sentinels(self.address, self._follow) if self.address.service else None
        self._nodes = [] if self._sentinels else list(self.address.seeds)  # that may hold the queue
        self._node = self._nodes[0] if self._nodes else None
        self._pool = self.address.pool(self._node)
        self._ask_layout_at = 0.0 if self._nodes else math.inf
        self._down = False

    def call(self, *command: Any) -> Any:
        return self.pipeline([command])[0]

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """One round trip, and one try: Unavailable leaves open whether the commands ran."""
        if not (wanted := _replicas.get()):
            return self._route(commands)
        # WAIT covers its own connection's writes, and a repeated call may have made none. On
        # another connection it could reach a new master, which has never seen the commands.
        write = ("HINCRBY", self.keys["meta"], "replica_waits", 1)
        *replies, _, count = self._route(
            [*commands, write, ("WAIT", wanted, _REPLICA_MILLISECONDS)]
        )
        if count < wanted:
            raise Unavailable(f"{count} of {wanted} replicas confirmed the request")
        return replies

    @contextmanager
    def replicated(self, replicas: int) -> Iterator[None]:
        """Inside, this thread's calls raise Unavailable unless so many replicas have them."""
        token = _replicas.set(replicas)
        try:
            yield
        finally:
            _replicas.reset(token)

    def touch(self) -> None:
        """Raises unless the server that holds the queue answers."""
        self.call("EXISTS", self.keys["meta"])

    def now_ms(self) -> int:
        """By the server's clock, which is the one that scripts put into leases and schedules."""
        seconds, microseconds = self.call("TIME")
        return int(seconds) * 1000 + int(microseconds) // 1000

    def retry_until_back(
        self,
        action: Callable[[], T],
        seconds: float = float("inf"),
        stop: threading.Event | None = None,
    ) -> T:
        """Repeat an action that is safe to repeat while Redis is away, or until `stop` is set."""
        deadline, pause = time.monotonic() + seconds, 0.02
        while True:
            try:
                outcome = action()
            except Unavailable as error:
                if time.monotonic() >= deadline or (stop and stop.is_set()):
                    raise
                if not self._down:
                    self._down = True
                    log.warning("%s; trying again", error)
                time.sleep(pause)
                pause = min(2 * pause, 0.5)
            else:
                if self._down:
                    self._down = False
                    log.info("Redis at %s is back", self.address.shown)
                return outcome

    def retry(self, action: Callable[[], T], seconds: float = 30.0) -> T:
        """For callers who wait: ride out a restart, but fail at once on a wrong address."""
        if not self.reached:
            try:
                return action()
            except Unavailable:
                if not self.reached:
                    raise
        return self.retry_until_back(action, seconds)

    def client(self) -> redis.Redis:
        """A redis-py client of the server that holds the queue now, for RQ."""
        self.retry(self.touch)
        return redis.Redis(connection_pool=self.address.pool(self._node))

    def close(self) -> None:
        if self._sentinels:
            self._sentinels.close()
        self._pool.disconnect()

    def _route(self, commands: Sequence[Command]) -> list[Any]:
        """To the server that holds the queue, past a Cluster's dead nodes and redirections."""
        if self._sentinels:
            try:
                self._sentinels.watch()
            except exceptions.RedisError as error:
                raise self._explain(error, None) from None
        unreachable: dict[Node | None, Exception] = {}
        for _ in range(len(self._nodes) + 4):
            with self._lock:
                node, pool = self._node, self._pool
            if node in unreachable:
                raise unreachable[node]
            try:
                return self._send(commands, node, pool)
            except exceptions.MovedError as error:
                self._move((error.host or (node or ("", 0))[0], int(error.port)))
                self._ask_layout_at = 0.0
            except _NotSent as failure:
                unreachable[node] = self._explain(failure.cause, node)
                if not isinstance(unreachable[node], Unavailable):
                    raise unreachable[node] from None
            except exceptions.RedisError as error:
                raise self._explain(error, node) from None
        raise Unavailable(f"the Cluster at {self.address.shown} is changing its layout")

    def _send(
        self, commands: Sequence[Command], node: Node | None, pool: redis.ConnectionPool
    ) -> list[Any]:
        # redis-py's own packing looks at each argument in Python, a third of the queue's cost.
        packed = b"".join(hiredis.pack_command(tuple(command)) for command in commands)
        try:
            connection = pool.get_connection()
        except exceptions.RedisError as error:
            raise _NotSent(error) from None
        except (ValueError, AttributeError, OSError):
            raise _NotSent(exceptions.ConnectionError("the connection was closed")) from None
        self.reached = True
        replies: list[Any] = []
        try:
            if node and time.monotonic() >= self._ask_layout_at:
                self._learn_nodes(connection, node)
            connection.send_packed_command([packed])
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except exceptions.ResponseError as error:
                    replies.append(error)
        except BaseException as error:
            connection.disconnect()
            if isinstance(error, ValueError | AttributeError | OSError):  # closed under a read
                raise exceptions.ConnectionError("the connection was closed") from error
            raise
        finally:
            pool.release(connection)
        for at in range(len(replies)):
            if isinstance(replies[at], Exception):
                del replies[at + 1 :]
                raise replies.pop()  # kept here, it would hold all its callers' data in a cycle
        return replies

    def _learn_nodes(self, connection: Any, asked: Node) -> None:
        """While this node lives: once it is dead, only the others can name its successor."""
        connection.send_command("CLUSTER", "SLOTS")
        try:
            slots = connection.read_response()
        except exceptions.ResponseError as error:
            if not str(error).startswith("BUSY"):
                self._ask_layout_at = math.inf  # it is no Cluster
            return
        nodes = [
            (host.decode() if host else asked[0], port)
            for entry in slots
            for host, port, *_ in entry[2:]
        ]
        self._nodes = list(dict.fromkeys([*self.address.seeds, *nodes]))
        self._ask_layout_at = time.monotonic() + _LAYOUT_SECONDS

    def _follow(self, master: Node) -> None:
        if master != self._node:
            old = self._pool
            self._move(master)
            old.disconnect()  # also under calls that wait for a frozen master

    def _move_past(self, node: Node | None) -> None:
        nodes = self._nodes
        if nodes and node == self._node:
            self._move(nodes[(nodes.index(node) + 1) % len(nodes) if node in nodes else 0])

    def _move(self, node: Node) -> None:
        with self._lock:
            if node != self._node:
                old, self._pool, self._node = self._pool, self.address.pool(node), node
                old.disconnect(inuse_connections=False)

    def _explain(self, error: exceptions.RedisError, node: Node | None) -> Exception:
        where, text = self.address.shown, str(error)
        if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError) or (
            any(word in text for word in _REFUSALS)
        ):
            return SetupError(f"Redis at {where} refused the user or password: {text}")
        if "CERTIFICATE_VERIFY_FAILED" in text:
            return SetupError(f"cannot trust Redis at {where}; add ?ssl_ca_certs=FILE: {text}")
        if isinstance(error, exceptions.OutOfMemoryError) or "'maxmemory'" in text:
            return QueueFull(f"Redis at {where} is at its maxmemory; send this again later")
        if "MISCONF" in text:  # it takes writes again by itself, once it can save them
            return Unavailable(f"Redis at {where} cannot write its files; is its disk full? {text}")
        if isinstance(error, _PASSING) or any(word in text for word in _PASSING_REPLIES):
            self._move_past(node)
            if isinstance(error, exceptions.BusyLoadingError):
                self.reached = True
            return Unavailable(f"cannot reach Redis at {where}: {text}")
        return error
