"""How the processes of a job first meet: through a store, before there is a process group."""

import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from wholebatch.distributed import network
from wholebatch.distributed.placement import Placement, master
from wholebatch.errors import LaunchError, RunError

DEFAULT_TIMEOUT = 1800.0
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
"""With "True" here, torch takes the launcher to host the store. Otherwise rank 0 does."""
REACH_SECONDS = 20.0
"""For a launcher's store, which is up before any process starts."""

_QUIET_SECONDS = 60.0


def connect(host: str, port: int, place: Placement, timeout: float) -> Any:
    url = f"tcp://{f'[{host}]' if ':' in host else host}:{port}"
    return next(dist.rendezvous(url, place.rank, place.size, timeout=timedelta(seconds=timeout)))[0]


class Rendezvous:
    """Returns once all processes have come."""

    def __init__(self, place: Placement, timeout: float) -> None:
        self.rank, self.size, self._rounds = place.rank, place.size, 0
        self.host, self.port = master(place)
        if os.environ.get(AGENT_STORE) == "True":
            _require_reachable(self.host, self.port)
        with _waiting(f"{place}, which meet at {self.host}:{self.port}", timeout):
            self.root = connect(self.host, self.port, place, timeout)
            """The store as a launcher sees it too."""
            self.store = _fresh(self.root, place.rank, place.size, timeout)
            address = network.source_address(self.host)
            # The first machine may reach itself over loopback. Its route to another one then shows its address.
            remote = [theirs for theirs in self.gather(address) if not network.is_loopback(theirs)]
            if remote and network.is_loopback(address):
                address = network.source_address(remote[0])
            machines = self.gather([socket.gethostname(), address])
        self.addresses: list[str] = [address for _, address in machines]
        self.local_ranks = [rank for rank, machine in enumerate(machines) if machine == machines[self.rank]]
        """The ranks on this machine."""

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in rank order."""
        self._rounds += 1
        keys = [f"gather/{self._rounds}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        return [json.loads(item) for item in self.store.multi_get(keys)]


def _require_reachable(host: str, port: int) -> None:
    """torch would try again until the timeout."""
    deadline = time.monotonic() + REACH_SECONDS
    while True:
        try:
            socket.create_connection((host, port), REACH_SECONDS).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise LaunchError(
                    f"{socket.gethostname()} cannot reach the first machine, which calls itself {host}:{port}: "
                    f"{error.strerror or error}. Give each machine's torchrun its own address with --local-addr, or "
                    f"use --node-rank and --master-addr. If gloo then cannot connect, set {network.VARIABLE}."
                ) from None
            time.sleep(0.2)


@contextmanager
def _waiting(situation: str, timeout: float) -> Iterator[None]:
    reminder = threading.Timer(
        _QUIET_SECONDS, sys.stderr.write, [f"{situation}. Still waiting; see the others' output.\n"]
    )
    reminder.start()
    try:
        yield
    except (dist.DistError, TimeoutError) as error:
        cause = str(error).partition("\n")[0]
        if "EADDRINUSE" in cause or "already in use" in cause:
            raise LaunchError(f"{situation}, but that port is in use. Choose another MASTER_PORT.") from None
        raise RunError(
            f"{situation}, but not all came within {timeout:g} s. Start each with its own RANK, and with a MASTER_ADDR "
            f"that it can reach. ({cause})"
        ) from None
    finally:
        reminder.cancel()


def _fresh(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """A part of the store that no earlier attempt has used.

    A launcher's store outlives a restart, and a process that reads a dead one's address from it hangs. Machines count
    restarts differently, so the first process makes up a name, and sends it to whoever asks with a token of their own.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"wholebatch/asks/{rank}", name)
        name = store.get(f"wholebatch/answer/{name}").decode()
        store.set(f"{name}/joined/{rank}", "")
    waiting, deadline = list(range(1, size)) if rank == 0 else [], time.monotonic() + timeout
    while waiting := [other for other in waiting if not store.check([f"{name}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Ranks {waiting} did not join.")
        for other in waiting:
            store.set(f"wholebatch/answer/{store.get(f'wholebatch/asks/{other}').decode()}", name)
        time.sleep(0.02)
    return dist.PrefixStore(name, store)
