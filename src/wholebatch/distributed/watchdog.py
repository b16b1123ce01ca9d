"""Ending a job's processes: together when all are done, and each by itself as soon as one has failed."""

import atexit
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial
from types import TracebackType
from typing import Any, cast

import torch
import torch.distributed as dist

from wholebatch.distributed import alarm, roll_call
from wholebatch.distributed.rendezvous import Rendezvous
from wholebatch.errors import InputError, printable

STOP_SECONDS = 10.0
"""How long a process has to end by itself, once any has failed."""

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Failure:
    rank: int
    message: str
    exit_code: int

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        return cls(rank, alarm.describe(error, rank)[1], 2 if isinstance(error, InputError) else 1)

    def show(self) -> None:
        print(f"error: {printable(self.message)}", file=sys.stderr, flush=True)


class Watchdog:
    """Keeps the job's first error in the store, where a thread of every process looks for it.

    A process that waits for an NCCL collective learns of nothing else until the timeout, and only some launchers end
    it. Under NCCL `destroy_process_group` is a collective too, so it is called only when all processes are about to.
    """

    running: "Watchdog | None" = None

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rank, self.local_ranks, self._size = rendezvous.rank, rendezvous.local_ranks, rendezvous.size
        self._host: Any = rendezvous.store  # On rank 0, the server lives as long as this object.
        self._store: Any = cast(Any, rendezvous.store).clone()  # The main thread may block the first connection.
        self._root, self._roll = rendezvous.root, rendezvous.root.clone()
        self._first: Failure | None = None
        self._connected, self._lock, self._over, self._pid = True, threading.RLock(), threading.Event(), os.getpid()
        self._thread = threading.Thread(target=self._watch, name="wholebatch watchdog", daemon=True)
        self._thread.start()
        self._excepthook, sys.excepthook = sys.excepthook, self._uncaught
        atexit.register(self._leave)
        Watchdog.running = self

    def report(self, error: BaseException) -> Failure:
        """Tell the others that this process ends with `error`, and return the job's first failure."""
        own = Failure.of(error, self.rank)
        with self._lock:
            self._note_failure(self._ask(lambda: self._store.compare_set("failure", "", json.dumps(astuple(own)))))
            self._first = self._first or own
            return self._first

    def stalled(self) -> str:
        """A sentence on the ranks that the others wait for, unless one has said why it failed."""
        has_failed = self._first or self._ask(lambda: self._store.check(["failure"]))
        if has_failed is None:
            return "The first process, or its launcher, does not answer."
        with suppress(RuntimeError):
            return "" if has_failed else roll_call.call(self._root, self._size)
        return ""

    def _uncaught(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        goes_on = sys.flags.inspect or hasattr(sys, "ps1") or os.getpid() != self._pid
        if alarm.timed_out(error) and not goes_on:
            error.add_note(self.stalled())
        first = None if goes_on else self.report(error)
        if first is None or first.rank == self.rank or not alarm.lost_peer(error):
            self._excepthook(kind, error, traceback)
        if first and first.rank != self.rank:
            first.show()

    def _watch(self) -> None:
        answered = self._ask(lambda: roll_call.answer(self._roll, self.rank, sys.maxsize))
        while self._first is None and not self._over.wait(_POLL_SECONDS):
            answered = self._ask(partial(roll_call.answer, self._roll, self.rank, answered))
            self._note_failure(self._ask(lambda: self._store.check(["failure"]) and self._store.get("failure")))
        if self._first and not self._over.wait(STOP_SECONDS):
            with suppress(OSError, ValueError):
                self._first.show()
                sys.stdout.flush()
            os._exit(self._first.exit_code)

    def _note_failure(self, stored: bytes | None) -> None:
        """Take note of the stored failure, which is null when rank 0 leaves early."""
        if stored:
            with self._lock:
                if (failure := json.loads(stored)) and self._first is None:
                    self._first = Failure(*failure)
                self._disconnect()

    def _leave(self) -> None:
        if os.getpid() != self._pid:
            return
        if self._first is None and dist.is_initialized() and torch.cuda.is_initialized():
            with suppress(RuntimeError):
                torch.cuda.synchronize()  # Others may need this process's part of a collective that is still queued.
        together = self._all_leave()
        if self.rank == 0 and not together:
            self._note_failure(self._ask(lambda: self._store.compare_set("failure", "", "null")))
        self._disconnect()
        if self.rank == 0:  # The store may go with this process.
            with suppress(RuntimeError):
                alarm.wait(lambda: self._store.add("disconnected", 0) == self._size)
        if dist.is_initialized():
            (dist.destroy_process_group if together else dist.distributed_c10d._abort_process_group)()
        self._over.set()
        self._thread.join(STOP_SECONDS)

    def _all_leave(self) -> bool:
        """Whether every process is here. `sys.exit(1)` on one of them looks like the end of its script."""

        def count(step: int = 0) -> int | None:
            return self._ask(lambda: self._store.add("leaving", step))

        count(1)
        alarm.wait(lambda: count() in (None, self._size) or self._ask(lambda: self._store.check(["verdict"])))
        verdict = "together" if count() == self._size else "apart"
        return self._ask(lambda: self._store.compare_set("verdict", "", verdict)) == b"together"

    def _disconnect(self) -> None:
        with self._lock:
            self._ask(lambda: self._store.add("disconnected", 1))
            self._connected = False

    def _ask(self, request: Callable[[], Any]) -> Any:
        """None once the store is gone, or may be: torch prints a stack trace for each request that fails."""
        with self._lock:
            if self._connected:
                with suppress(RuntimeError):
                    return request()
            self._connected = False
            return None
