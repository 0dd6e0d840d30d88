"""Idle connections between rank 0 and the others, which tell when a process is gone.

The kernel closes them when a process dies, so unlike a heartbeat they never mistake a busy rank for a dead one.
"""

import contextlib
import json
import os
import secrets
import selectors
import socket
import time
import weakref
from collections.abc import Callable
from typing import Any

_CONNECT_SECONDS = 5
_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Lifelines:
    """Carries one farewell from each rank to all the others. A rank that cannot connect goes unwatched."""

    def __init__(self, rank: int, exchange: Callable[[Any, str], list[Any]]) -> None:
        self.rank = rank
        self._selector = selectors.PollSelector() if hasattr(selectors, "PollSelector") else selectors.SelectSelector()
        self._unread: dict[socket.socket, bytes] = {}
        one_machine = len(set(exchange(socket.gethostname(), "start-up"))) == 1
        if rank == 0:
            self._accept(one_machine, exchange)
        else:
            self._connect(exchange)

    def _accept(self, one_machine: bool, exchange: Callable[[Any, str], list[Any]]) -> None:
        host = "127.0.0.1" if one_machine else os.environ.get("MASTER_ADDR", socket.gethostname())
        with socket.create_server((host if one_machine else "", 0), backlog=socket.SOMAXCONN) as server:
            exchange((host, server.getsockname()[1]), "start-up")
            tokens = exchange(None, "start-up")
            ranks = {token: rank for rank, token in enumerate(tokens) if token}
            server.settimeout(_CONNECT_SECONDS)
            with contextlib.suppress(OSError):
                while ranks:
                    line, _ = server.accept()
                    line.settimeout(_CONNECT_SECONDS)
                    if (rank := ranks.pop(line.recv(16), None)) is None:
                        line.close()
                    else:
                        self._keep(line, rank)

    def _connect(self, exchange: Callable[[Any, str], list[Any]]) -> None:
        address, token = exchange(None, "start-up")[0], secrets.token_bytes(16)
        try:
            line = socket.create_connection(address, timeout=_CONNECT_SECONDS)
            line.sendall(token)
            self._keep(line, 0)
        except OSError:
            token = b""
        exchange(token, "start-up")

    def _keep(self, line: socket.socket, rank: int) -> None:
        # Probes find a machine that lost power, which closes nothing.
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 9)):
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
            news = [json.loads(text) for text in whole] if data else [{"rank": key.data, "error": "its process died"}]
            if any(farewell["rank"] == key.data for farewell in news):
                self._drop(line)
            farewells += news
        if self.rank == 0:
            for farewell in farewells:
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


def _close_inherited() -> None:
    """A forked loader worker would otherwise keep its dead rank's lines open."""
    for line in list(_open):
        line.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
