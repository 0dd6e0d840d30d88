"""Idle connections between rank 0 and the others, which tell when a process is gone.

The kernel closes them when a process dies, so unlike a heartbeat they never mistake a busy rank for a dead one.
"""

import contextlib
import json
import math
import os
import secrets
import selectors
import socket
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

Exchange = Callable[[Any, str], list[Any]]

_CONNECT_SECONDS = 5
_PROBES = 120
_LOOPBACK = "127.0.0.1"
_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Lifelines:
    """Carries one farewell from each rank to all the others. Making it is a collective.

    A message with "left" set to False is no farewell. It goes to rank 0 alone, and its sender stays connected.
    """

    def __init__(self, rank: int, exchange: Exchange, timeout: timedelta) -> None:
        self.rank, self._timeout = rank, timeout
        self._selector = selectors.PollSelector() if hasattr(selectors, "PollSelector") else selectors.SelectSelector()
        self._unread: dict[socket.socket, bytes] = {}
        hosts = exchange((socket.gethostname(), os.environ.get("MASTER_ADDR")), "start-up")
        self.unconnected = set(range(1, len(hosts)))  # the same on every rank
        # One machine needs no port that is open to the network. Machines that share a name go on to the next address.
        loopback = _LOOPBACK if len({name for name, _ in hosts}) == 1 else None
        for address in filter(None, dict.fromkeys((loopback, hosts[0][1], hosts[0][0]))):
            if self.unconnected:
                self.unconnected -= self._accept(address, exchange) if rank == 0 else self._connect(address, exchange)

    def _accept(self, address: str, exchange: Exchange) -> set[int]:
        """On rank 0. This and `_connect` make the same three exchanges, and return the ranks that got through."""
        server, connected = _listening_socket(address), set[int]()
        exchange(server and server.getsockname()[1], "start-up")
        ranks = {token: rank for rank, token in enumerate(exchange(None, "start-up")) if token}
        if server is not None:
            with server, contextlib.suppress(OSError):
                while ranks:
                    line, _ = server.accept()
                    line.settimeout(_CONNECT_SECONDS)
                    if (rank := ranks.pop(line.recv(16), None)) is None:
                        line.close()
                    else:
                        self._keep(line, rank)
                        connected.add(rank)
        return exchange(connected, "start-up")[0]

    def _connect(self, address: str, exchange: Exchange) -> set[int]:
        port, token, line = exchange(None, "start-up")[0], secrets.token_bytes(16), None
        if port and self.rank in self.unconnected:
            with contextlib.suppress(OSError):
                line = socket.create_connection((address, port), timeout=_CONNECT_SECONDS)
                line.sendall(token)
        exchange(line and token, "start-up")
        connected = exchange(None, "start-up")[0]
        if line is not None:  # unless rank 0 confirms it, something else answered, and its hanging up means nothing
            self._keep(line, 0) if self.rank in connected else line.close()
        return connected

    def _keep(self, line: socket.socket, rank: int) -> None:
        # A machine that loses power closes nothing, so the kernel probes the line. It gives up only after the
        # timeout of the job's collectives, since those outlive a shorter pause of the network.
        interval = min(math.ceil(self._timeout.total_seconds() / _PROBES), 32767)  # the kernel takes no more
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", interval), ("TCP_KEEPCNT", _PROBES)):
            if hasattr(socket, option):
                line.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self._selector.register(line, selectors.EVENT_READ, rank)
        self._unread[line] = b""
        _open.add(line)

    def listen(self, seconds: float) -> list[dict[str, Any]]:
        """Wait up to `seconds` for farewells. A rank that died gets one made for it."""
        if not self._unread:
            time.sleep(seconds)
            return []
        farewells = []
        for key, _ in self._selector.select(seconds):
            line: Any = key.fileobj
            try:
                data = line.recv(65536)
            except OSError:
                data = b""
            *whole, self._unread[line] = (self._unread[line] + data).split(b"\n")
            death = {"rank": key.data, "died": True, "error": "its process died"}
            news = [json.loads(text) for text in whole] if data else [death]
            if any(message["rank"] == key.data and _is_farewell(message) for message in news):
                self._drop(line)
            farewells += news
        if self.rank == 0:
            for farewell in filter(_is_farewell, farewells):
                self.send(farewell)
        return farewells

    def send(self, farewell: dict[str, Any]) -> None:
        """Tell the ranks at the other ends."""
        for line in list(self._unread):
            with contextlib.suppress(OSError):
                line.sendall(json.dumps(farewell).encode() + b"\n")

    def close(self) -> None:
        """Hang up."""
        for line in list(self._unread):
            self._drop(line)

    def _drop(self, line: socket.socket) -> None:
        self._selector.unregister(line)
        del self._unread[line]
        line.close()


def _is_farewell(message: dict[str, Any]) -> bool:
    return message.get("left", True)


def _listening_socket(address: str) -> socket.socket | None:
    """A free port that others can reach at this address: on the loopback, or else on all interfaces."""
    both = address != _LOOPBACK and socket.has_dualstack_ipv6()
    place, family = _LOOPBACK if address == _LOOPBACK else "", socket.AF_INET6 if both else socket.AF_INET
    try:
        server = socket.create_server((place, 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    except OSError:
        return None
    server.settimeout(_CONNECT_SECONDS)
    return server


def _close_inherited() -> None:
    """A forked loader worker would otherwise keep its dead rank's lines open."""
    for line in list(_open):
        line.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
