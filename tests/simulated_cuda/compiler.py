"""`torch.compile` for the device. Dynamo traces as it would for a GPU, and this stands in for Inductor.

A graph of element-wise operations and reductions that needs no gradient counts as one kernel, which writes its
results and reads its inputs: twice if it reduces, since a row may not fit in registers. Other graphs run unfused.
"""

import torch

from simulated_cuda import counts
from simulated_cuda.kernels import size_of, tensors_in

_REDUCTIONS = ("sum", "mean", "amax", "softmax", "logsumexp", "cross_entropy")
_PRODUCTS = ("mm", "matmul", "linear", "einsum", "attention", "conv")


def _fused(graph):
    operations = [getattr(node.target, "__name__", node.target) for node in graph.graph.nodes if "call" in node.op]
    if any(word in name for name in operations for word in _PRODUCTS):
        return graph.forward
    reads = 1 + any(word in name for name in operations for word in _REDUCTIONS)

    def run(*args):
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args)):
            return graph.forward(*args)
        launches, traffic = counts.launches.copy(), counts.traffic.copy()
        peak, capacity, counts.capacity.value = counts.peak.value, counts.capacity.value, 2**62
        try:
            results = graph.forward(*args)
        finally:
            counts.peak.value, counts.capacity.value = max(peak, counts.live.value), capacity
            counts.launches, counts.traffic = launches, traffic
        if counts.live.value > capacity:
            raise torch.OutOfMemoryError("CUDA out of memory in a compiled kernel.")
        launches["compiled"] += 1
        traffic["compiled"] += reads * size_of(args) + size_of(results)
        return results

    return run


def install():
    inductor = torch._TorchCompileInductorWrapper.__call__

    def compile_graph(self, graph, inputs, **options):
        return _fused(graph) if any(x.is_cuda for x in tensors_in(inputs)) else inductor(self, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph
