"""Pipelines to a Valkey or Redis server, or to the nodes of a cluster, that fail fast.

The client library's cluster pipeline is not used: after a failure it retries command by command and sleeps in between,
which has no useful bound. Its map of the cluster is, with one plain pipeline for each node.
"""

import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import valkey
from valkey.cluster import ClusterNode, NodesManager
from valkey.crc import key_slot
from valkey.exceptions import ReadOnlyError, ValkeyClusterException

from kvd.tiers.remote.address import Address
from kvd.tiers.workers import Steps

log = logging.getLogger(__name__)

Command = tuple[Any, ...]
"""A command's name, its key (bytes) and its other arguments."""

_CHECK_INTERVAL_S = 0.5
_FIRST_CHECK_S = 1.0
_SCAN_KEYS = 512
_PROBE_KEY = b"kvd1:probe"  # It never exists.
_FAILURES = (valkey.ValkeyError, ValkeyClusterException, OSError, ValueError)


class Unavailable(Exception):
    """Stands for the reply that a node did not give."""


class Usage(NamedTuple):
    limit_bytes: int = 0  # 0 for none
    used_bytes: int = 0
    keys: int = 0
    policy: str = ""


def is_full(error: Exception) -> bool:
    return isinstance(error, valkey.exceptions.OutOfMemoryError)


class Servers:
    """Safe to use from many threads. A node that failed is not asked again until `check` has reached it."""

    def __init__(self, address: Address, timeout_s: float) -> None:
        self.address = address
        self.disconnects = 0
        self.usages: list[Usage] = []  # of the nodes that answered the last check
        self._closed = threading.Event()
        self._options: dict[str, Any] = {
            **address.login,
            "socket_timeout": timeout_s,
            "socket_connect_timeout": timeout_s,
            "socket_keepalive": True,
            "connection_class": (
                valkey.Connection if address.tls is None else functools.partial(valkey.SSLConnection, **address.tls)
            ),
        }
        self._seed = valkey.ConnectionPool(host=address.host, port=address.port, db=address.db, **self._options)
        self._cluster: NodesManager | None = None
        self._moved = False
        self._lock = threading.Lock()
        self._up: set[valkey.ConnectionPool] = set()
        self._problems: dict[str, str] = {}

    @property
    def reachable(self) -> bool:
        return bool(self._up)

    @property
    def healthy(self) -> bool:
        return self._up.issuperset(self._pools()) and not self._problems

    def run(self, commands: Sequence[Command]) -> Steps[list[Any]]:
        """A reply or an exception for each command. All nodes get their commands before any reply is read."""
        replies: list[Any] = [Unavailable()] * len(commands)
        shares: dict[valkey.ConnectionPool | None, list[int]] = defaultdict(list)
        for index, command in enumerate(commands):
            shares[self._pool_of(command[1])].append(index)
        sent: dict[valkey.ConnectionPool, Any] = {}
        try:
            for pool, indices in shares.items():
                if pool is not None and pool in self._up:
                    try:
                        connection = sent[pool] = pool.get_connection("PIPELINE")
                        connection.send_packed_command(connection.pack_commands([commands[i] for i in indices]))
                    except _FAILURES as error:
                        self._mark_down(pool, error)
                    yield
            for pool in [pool for pool in sent if pool in self._up]:
                try:
                    for index in shares[pool]:
                        replies[index] = self._read(sent[pool])
                    if any(isinstance(replies[index], ReadOnlyError) for index in shares[pool]):
                        sent[pool].disconnect()  # The address may lead to the new primary by now.
                    pool.release(sent.pop(pool))
                except _FAILURES as error:
                    self._mark_down(pool, error)
                yield
        finally:
            # Replies that were never read must not be taken for the next pipeline's.
            for pool, connection in sent.items():
                connection.disconnect()
                pool.release(connection)
        return replies

    def scan(self, pattern: bytes) -> Iterator[list[bytes]]:
        """The names that match, on every node, a few at a time. Raises unless all nodes answer."""
        for pool in self._pools():
            if pool not in self._up:
                raise Unavailable
            client: Any = valkey.Valkey(connection_pool=pool)
            cursor = None
            while cursor != 0:
                cursor, names = client.scan(cursor or 0, pattern, _SCAN_KEYS)
                yield names

    def watch(self) -> None:
        """Keeps checking in the background. Waits briefly for the first check, so that the first lookup can hit."""
        checked = threading.Event()

        def keep_checking() -> None:
            while True:
                self.check()
                checked.set()
                if self._closed.wait(_CHECK_INTERVAL_S):
                    return

        threading.Thread(target=keep_checking, name="remote-watch", daemon=True).start()
        checked.wait(_FIRST_CHECK_S)

    def check(self) -> None:
        """Connects, follows a cluster's changes and tries the nodes that are down."""
        if not self._up or self._moved or self._problems:
            self._moved = False
            try:
                self._discover()
            except Exception as error:  # The library trusts the shape of replies; the URL may name any service.
                self._mark_down(self._seed, error)
                return
        pools = self._pools()
        with self._lock:
            self._up &= set(pools)
            self._problems = {name: self._problems[name] for name in map(_name, pools) if name in self._problems}
        usages = []
        for pool in pools:
            try:
                usages.append(_usage(pool, self.address.db))
                refusal = None if self._cluster else _refusal_of_writes(pool)
            except Exception as error:
                self._mark_down(pool, error)
                continue
            with self._lock:
                if pool not in self._up:
                    log.info("remote tier: connected to %s", _name(pool))
                self._up.add(pool)
                if refusal is None:
                    self._problems.pop(_name(pool), None)
                    continue
                problem = f"it refuses writes: {self.address.redact(refusal)}"
                if self._problems.get(_name(pool)) != problem:
                    log.warning("remote tier: %s: %s", _name(pool), problem)
                self._problems[_name(pool)] = problem
            pool.disconnect(inuse_connections=False)  # After a failover, only a new connection finds the primary.
        self.usages = usages

    @property
    def problem(self) -> str:
        return "; ".join(f"{name}: {text}" for name, text in list(self._problems.items()))

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._up.clear()
        for pool in {self._seed, *self._pools()}:
            pool.disconnect(inuse_connections=False)

    def _discover(self) -> None:
        if self._cluster is not None:
            try:
                return self._cluster.initialize()
            except _FAILURES:
                pass  # Every known node is gone, but the URL's name may lead to new ones.
        try:
            valkey.Valkey(connection_pool=self._seed).execute_command("CLUSTER SLOTS")
        except valkey.ResponseError:
            self._cluster = None
        else:
            seed = ClusterNode(self.address.host, self.address.port)
            self._cluster = NodesManager([seed], from_url=True, **self._options)

    def _pools(self) -> list[valkey.ConnectionPool]:
        if self._cluster is None:
            return [self._seed]
        return [node.valkey_connection.connection_pool for node in self._cluster.get_nodes_by_server_type("primary")]

    def _pool_of(self, key: bytes) -> valkey.ConnectionPool | None:
        if (cluster := self._cluster) is None:
            return self._seed
        nodes = cluster.slots_cache.get(key_slot(key))
        self._moved |= not nodes
        return nodes[0].valkey_connection.connection_pool if nodes else None

    def _read(self, connection: Any) -> Any:
        try:
            return connection.read_response()
        except valkey.ResponseError as error:
            self._moved |= str(error).startswith(("MOVED", "CLUSTERDOWN"))
            return error.with_traceback(None)

    def _mark_down(self, pool: valkey.ConnectionPool, error: Exception) -> None:
        problem = self.address.redact(str(error))
        with self._lock:
            if _name(pool) not in self._problems and not self._closed.is_set():
                self.disconnects += 1
                log.warning("remote tier: %s is unavailable: %s", _name(pool), problem)
            self._up.discard(pool)
            self._problems[_name(pool)] = problem


def _name(pool: valkey.ConnectionPool) -> str:
    return f"{pool.connection_kwargs['host']}:{pool.connection_kwargs['port']}"


def _refusal_of_writes(pool: valkey.ConnectionPool) -> str | None:
    """Tries a write that changes nothing. A replica refuses it, and so does a server that cannot save or replicate."""
    try:
        valkey.Valkey(connection_pool=pool).unlink(_PROBE_KEY)
    except valkey.ResponseError as error:
        return str(error)
    return None


def _usage(pool: valkey.ConnectionPool, db: int) -> Usage:
    client: Any = valkey.Valkey(connection_pool=pool)
    try:
        info = client.info("memory") | client.info("keyspace")
    except valkey.ResponseError:  # A user whose ACL forbids INFO can still use the cache.
        client.ping()
        return Usage()
    numbers = info.get("maxmemory", 0), info.get("used_memory", 0), info.get(f"db{db}", {}).get("keys", 0)
    return Usage(int(numbers[0]), int(numbers[1]), int(numbers[2]), info.get("maxmemory_policy", ""))
