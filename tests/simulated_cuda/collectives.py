"""Collectives on the device's tensors, which travel over gloo."""

import torch
import torch.distributed as dist

from simulated_cuda import counts
from simulated_cuda.kernels import LARGE, each, on_host, register, tensors_in

_NAMES = ["allreduce_", "reduce_", "broadcast_", "scatter_", "gather_", "barrier", "alltoall_base_"]
_NAMES += ["allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "_reduce_scatter_base_"]


def _forwarded(op):
    def run(*args, **kwargs):
        tensors = tensors_in(args)
        if not all(x.is_cuda and x.is_contiguous() for x in tensors):
            raise RuntimeError(f"{op}: tensors must be CUDA and dense")
        counts.collectives[op._schema.name] += 1
        counts.sent[op._schema.name] += max(x.nbytes for x in tensors)
        if counts.dry and any(x.numel() > LARGE for x in tensors):
            least = min(x.numel() for x in tensors)
            result = op(*each(lambda x: torch.zeros(x.numel() // least), args), **kwargs)
        else:
            result = op(*each(on_host, args), **kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        dist.Work.unbox(work).wait()
        return (args[0], work) if len(op._schema.returns) == 2 else work

    return run


def _without_nccl(join):
    def init_process_group(backend=None, *args, **kwargs):
        # Where the name is just "gloo", DeepSpeed sends copies on the host.
        return join("cpu:gloo,cuda:gloo" if "nccl" in str(backend) else backend, *args, **kwargs)

    return init_process_group


def install():
    for name in _NAMES:
        op = getattr(torch.ops.c10d, name).default
        register(op, _forwarded(op))
    dist.init_process_group = _without_nccl(dist.init_process_group)
