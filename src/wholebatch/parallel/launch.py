"""Joining the processes that a launcher started."""

import atexit
import os
import time
import uuid

import torch
import torch.distributed as dist

_JOIN_SECONDS = 1800  # As long as torch waits for a process.


def init() -> torch.device:
    """Join the launcher's process group, if there is one, and return this process's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if index >= torch.cuda.device_count():
            raise RuntimeError(
                f"Local rank {index} has no GPU of its own: this machine shows {torch.cuda.device_count()}. "
                "Start at most one process per GPU."
            )
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() and not dist.is_initialized():
        backend = _backend(device)
        if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0":
            dist.init_process_group(backend)
        else:
            store, rank, size = next(dist.rendezvous("env://"))
            dist.init_process_group(backend, store=_fresh(store, rank, size), rank=rank, world_size=size)
        atexit.register(_leave)
    return device


def require_group(device: torch.device) -> None:
    """Give a lone process a group of its own, which sharding engines cannot do without."""
    if not dist.is_initialized():
        dist.init_process_group(_backend(device), store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(_leave)


def _backend(device: torch.device) -> str:
    # Gloo beside NCCL carries the small control messages, which then do not wait for the GPU.
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def _fresh(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the launcher's store that no earlier attempt has used.

    The store outlives a restart, and a process that reads a dead one's address from it hangs. Machines count restarts
    differently, so the first process makes up a name, and sends it to whoever asks with a token of their own.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"wholebatch/asks/{rank}", name)
        name = store.get(f"wholebatch/answer/{name}").decode()
        store.set(f"{name}/joined/{rank}", "")
    waiting, deadline = list(range(1, size)) if rank == 0 else [], time.monotonic() + _JOIN_SECONDS
    while waiting := [other for other in waiting if not store.check([f"{name}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"Ranks {waiting} did not join.")
        for other in waiting:
            store.set(f"wholebatch/answer/{store.get(f'wholebatch/asks/{other}').decode()}", name)
        time.sleep(0.02)
    return dist.PrefixStore(name, store)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
