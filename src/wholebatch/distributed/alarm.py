"""Stopping every process when one fails in the middle of a pass that communicates."""

import json
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from wholebatch.distributed.communicator import Communicator, PeerError, out_of_memory
from wholebatch.errors import InputError, RunError

GRACE_SECONDS = 2.0
"""How long a process that has failed waits for the others to fail alike, which leaves their connections usable."""

_UNSENT_TAG = 0x7762
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
_KINDS = {kind.__name__: kind for kind in (InputError, RunError, torch.OutOfMemoryError, PeerError)}


class Alarm:
    """The others may be inside any collective, where no message reaches them. So the first error goes into the
    rendezvous store, and the connections are closed: each process then fails in turn, and finds the cause there.
    """

    def __init__(self, comm: Communicator, groups: Iterable[dist.ProcessGroup]) -> None:
        self._comm, self._own = comm, cast(dist.ProcessGroup, comm.group or dist.group.WORLD)
        self._groups = list(dict.fromkeys([self._own, *groups]))
        self._name, self._raised = comm.all_gather_or_raise(secrets.token_hex(8))[0], 0

    def spread(self, error: Exception) -> Exception:
        """Stop the others, and return what to raise: `error`, or the one on another process that caused it."""
        if self._comm.size == 1:
            return error
        self._raised += 1
        mine = json.dumps(describe(error, self._comm.rank))
        with suppress(RuntimeError):  # The store goes with the process that hosts it.
            store = dist.PrefixStore(f"wholebatch/{self._name}/{self._raised}", self._own.get_group_store())
            first = store.compare_set("first", "", mine).decode()
            store.add("stopped", 1)

            def all_stopped() -> bool:
                return store.add("stopped", 0) == self._comm.size

            wait(lambda: all_stopped() or store.check(["closed"]))
            if store.check(["closed"]) or not all_stopped():
                store.set("closed", "")
                for group in self._groups:
                    _close(group)
                wait(all_stopped)
                name, message = json.loads(first)
                return error if first == mine else _KINDS[name](message)
        return error


def lost_peer(error: BaseException) -> bool:
    """Whether the error says only that another process has closed its connections."""
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _LOST_PEER)


def timed_out(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "Timed out waiting" in str(error)


def describe(error: BaseException, rank: int) -> tuple[str, str]:
    """The name of the class and the message with which other processes show the error."""
    if isinstance(error, InputError | RunError | PeerError):
        return next(name for name, kind in _KINDS.items() if isinstance(error, kind)), str(error)
    kind = torch.OutOfMemoryError if out_of_memory(error) else PeerError
    return kind.__name__, f"Rank {rank} failed: {type(error).__name__}: {error}"


def wait(done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while not done() and time.monotonic() < deadline:
        time.sleep(0.01)


def _close(group: dist.ProcessGroup) -> None:
    if group.size() == 1:
        return
    with suppress(RuntimeError):
        if "cpu:gloo" in dist.get_backend_config(group):
            # Gloo ignores `abort`, but closes all its connections when a receive times out.
            for rank in set(range(group.size())) - {group.rank()}:
                with suppress(RuntimeError):
                    group.recv([torch.zeros(1)], rank, _UNSENT_TAG).wait(timedelta(milliseconds=1))
        group.abort()  # A group may have NCCL beside gloo.
