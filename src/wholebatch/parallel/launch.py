"""Joining the processes that a launcher started."""

import atexit
import os

import torch
import torch.distributed as dist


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
        # Gloo beside NCCL carries the small control messages, which then do not wait for the GPU.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    return device


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
