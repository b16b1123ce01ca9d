"""Joining the processes that a launcher started."""

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from wholebatch.distributed import network
from wholebatch.distributed.placement import Placement, placement
from wholebatch.distributed.rendezvous import DEFAULT_TIMEOUT, Rendezvous
from wholebatch.distributed.watchdog import Watchdog
from wholebatch.errors import LaunchError, RunError


def init(*, timeout: float | None = None) -> torch.device:
    """Join the processes that `torchrun`, `srun` or `mpirun` started, if any, and return this process's device.

    An uncaught error on one of them then ends all.

    Args:
        timeout: Seconds that a process waits for the others, to join and in each collective. Default: 1800.
    """
    if timeout is not None and not 1 <= timeout < 1e9:
        raise ValueError(f"The timeout must be at least 1 second and below 1e9, not {timeout}.")
    if not dist.is_initialized():
        place = placement()
        if place.size > 1 or all(map(os.environ.get, ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])):
            return _join(place, timeout)
    elif timeout is not None:
        dist.group.WORLD.set_timeout(timedelta(seconds=timeout))  # type: ignore[union-attr]
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = _local_rank(torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise LaunchError(_too_few_gpus(index))
    return _use(index)


def require_group(device: torch.device) -> None:
    """Give a lone process a group of its own, which sharding engines cannot do without."""
    if not dist.is_initialized():
        dist.init_process_group(_backend(device), store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(_leave)


def _join(place: Placement, timeout: float | None) -> torch.device:
    rendezvous = Rendezvous(place, timeout or DEFAULT_TIMEOUT)
    Watchdog(rendezvous)
    local_rank = _local_rank(rendezvous.local_ranks.index(place.rank))
    index, crowded = _choose_gpu(rendezvous, local_rank)
    problems = rendezvous.gather(network.choose_interface(rendezvous.addresses, place.rank) or crowded)
    if any(problems):
        raise LaunchError(next(filter(None, problems)))
    # Other libraries read these, and take LOCAL_RANK for the number of the GPU.
    os.environ.update(RANK=str(place.rank), WORLD_SIZE=str(place.size))
    os.environ["LOCAL_RANK"] = str(local_rank if index is None else index)
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(len(rendezvous.local_ranks)))
    device = torch.device("cpu") if index is None else _use(index)
    if timeout is not None:  # Groups that are made later, as DeepSpeed's is, do not inherit the first one's.
        dist.distributed_c10d.default_pg_timeout = timedelta(seconds=timeout)
    try:
        dist.init_process_group(_backend(device), store=rendezvous.store, rank=place.rank, world_size=place.size)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise RunError(f"Rank {place.rank} cannot connect to the others. {network.FIX} ({error})") from None
    return device


def _local_rank(default: int) -> int:
    text = os.environ.get("LOCAL_RANK", "")
    return int(text) if text.isdecimal() else default


def _choose_gpu(rendezvous: Rendezvous, local_rank: int) -> tuple[int | None, str | None]:
    """Its index, and why it cannot be used. A scheduler may show each process only its own, which is then number 0."""
    index, identity = None, ""
    if torch.cuda.is_available():
        index = local_rank % torch.cuda.device_count()
        identity = str(getattr(torch.cuda.get_device_properties(index), "uuid", index))
    identities = rendezvous.gather(identity)
    if any(identities) and not identity:
        return None, f"Rank {rendezvous.rank} has no GPU that torch can use, but others do. Give each process one."
    shared = [identities[rank] for rank in rendezvous.local_ranks].count(identity) > 1
    return index, _too_few_gpus(local_rank) if shared and index not in (None, local_rank) else None


def _too_few_gpus(local_rank: int) -> str:
    return (
        f"Local rank {local_rank} has no GPU of its own: this machine shows {torch.cuda.device_count()}. "
        "Start at most one process per GPU."
    )


def _use(index: int) -> torch.device:
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device


def _backend(device: torch.device) -> str:
    # Gloo beside NCCL carries the small control messages, which then do not wait for the GPU.
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
