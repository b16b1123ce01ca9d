"""Every CPU kernel as a CUDA kernel: it is checked and counted, and then runs on the host's view of the same bytes."""

import math
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor

from simulated_cuda import counts

DEVICE = torch.device("cuda", counts.index.value)
LARGE = 1 << 16  # Elements. A dry run computes only kernels whose tensors are all smaller.
PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm"}
generator = torch.Generator().manual_seed(7)

# The size or the value of their result must reach the host.
_SYNCING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_SYNCING |= {"_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # Their indices may be on the host.
_GATHERS = {"index", "index_select", "gather"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}
_OVERWRITING = {"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_"}


def each(function, tree):
    """`tree` with `function` applied to its tensors, and the host in place of any device."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)(each(function, item) for item in tree)
    if type(tree) is dict:
        return {key: each(function, item) for key, item in tree.items()}
    return torch.device("cpu") if isinstance(tree, torch.device) else tree


def tensors_in(tree):
    found = []
    each(found.append, tree)
    return found


def on_host(tensor):
    return torch.ops.simulated_cuda.on_host.default(tensor) if tensor.is_cuda else tensor


def _on_meta(tensor):
    return _like(tensor, "meta") if tensor.is_cuda else tensor


def _on_device(tensor):
    moved = _like(tensor, DEVICE)
    if not tensor.is_meta:
        flat = (moved.untyped_storage().nbytes() // tensor.itemsize,), (1,)  # Strides may be 0.
        on_host(moved).as_strided(*flat).copy_(tensor.as_strided(*flat))
    return moved


def _like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def size_of(tree):
    """Bytes, with those of an expanded tensor counted once."""
    return sum(
        x.itemsize * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors_in(tree)
    )


class Kernel:
    """Runs `op` on the device, through the CPU's kernel or through `function`."""

    def __init__(self, op, function=None):
        self.op, self.function, self.name = op, function, op._schema.name.partition("::")[2]
        arguments, returns = op._schema.arguments, op._schema.returns
        self.written = [(at, x.name) for at, x in enumerate(arguments) if x.alias_info and x.alias_info.is_write]
        self.returns_written = bool(self.written) and (not returns or bool(returns[0].alias_info))
        self.random = torch.Tag.nondeterministic_seeded in op.tags
        self.outlines = {}

    def __call__(self, *args, **kwargs):
        tensors = tensors_in((args, kwargs))
        self.check(tensors, args, kwargs)
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in self.written]
        large = self.name in PRODUCTS or any(x.numel() > LARGE for x in tensors)  # Thin factors give a large product.
        dry = counts.dry and large and self.name not in _SYNCING
        compute = self.outline if dry else self.compute
        if len(written) == 1 and self.written[0][1] in kwargs and not tensors_in(written)[0].numel():
            # An `out` that the kernel must give its size.
            fresh = torch.empty(0, dtype=written[0].dtype, device="meta" if dry else "cpu")
            result = compute(args, kwargs | {self.written[0][1]: fresh})
            written[0].resize_(result.shape)
            if not dry:
                on_host(written[0]).copy_(result)
        elif not (dry and self.returns_written):
            result = compute(args, kwargs)
        if self.returns_written:
            returned = written[: len(self.op._schema.returns)]
            result = tuple(returned) if len(returned) > 1 else next(iter(returned), None)
        else:
            result = each(_on_device, result)
        counts.launches[self.name] += 1
        counts.traffic[self.name] += self.traffic(args, written if self.returns_written else result)
        return result

    def check(self, tensors, args, kwargs):
        if self.name == "copy_":
            target, source = args[:2]
            if target.is_cuda != source.is_cuda and target.numel():
                if not (args[2] if len(args) > 2 else kwargs.get("non_blocking")):
                    counts.sync()
                if target.is_cuda and not source.is_pinned():
                    counts.note(counts.pageable)
            return
        if self.name in _INDEXING:
            if any(index.dtype == torch.bool or not index.is_cuda for index in tensors_in(args[1])):
                counts.sync()
            tensors = [args[0].view(1) if args[0].ndim == 0 else args[0], *tensors_in(args[2:])]
        if any(not x.is_cuda and x.ndim for x in tensors) and not self.name.startswith("_foreach_"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda and cpu in {self.op}")
        if self.name in _SYNCING:
            counts.sync()

    def compute(self, args, kwargs):
        with (
            _device_generator() if self.random else nullcontext(),
            torch.autocast("cpu", enabled=False) if self.function else nullcontext(),
        ):
            return (self.function or self.op)(*each(on_host, args), **each(on_host, kwargs))

    def outline(self, args, kwargs):
        """The result without its values. Meta kernels are slow, so it is remembered."""
        key = repr(each(lambda x: (x.shape, x.stride(), x.dtype), (args, kwargs)))
        if key not in self.outlines:
            self.outlines[key] = (self.function or self.op)(*each(_on_meta, args), **each(_on_meta, kwargs))
        return self.outlines[key]

    def traffic(self, args, results):
        if self.name in _GATHERS:
            return 2 * size_of(results)
        if self.name in _SCATTERS:
            return 3 * size_of(args[1:])
        return size_of(args[1:] if self.name in _OVERWRITING else args) + size_of(results)


@contextmanager
def _device_generator():
    host = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def _summing_in_fp32(op):
    """As a GPU's matrix products do. Most CPUs would also be a hundred times slower in half precision."""

    def widen(x):
        return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x

    def product(*args, **kwargs):
        kinds = {x.dtype for x in tensors_in(args) if x.is_floating_point()}
        if len(kinds) > 1:
            raise RuntimeError(f"{op} expected operands of one type, but got {kinds}")
        target = args[0] if op._schema.name.endswith("_") else kwargs.get("out")
        result = op(*each(widen, args), **each(widen, kwargs))
        return result.to(args[0].dtype) if target is None or not target.numel() else target.copy_(result)

    return product


@cache
def _library(namespace):
    return torch.library.Library(namespace, "IMPL")


def register(op, function, key="CUDA"):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of replacing a kernel.
        _library(op.namespace).impl(op, function, key, allow_override=True)


def forward_aten():
    """Register each operation that has a CPU kernel, or that is one kernel on a GPU and a loop on a CPU."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        fused = name.startswith("_foreach_") and (name.endswith("_") or rest == "_foreach_norm.Scalar")
        fused |= name in ("copy_", "_grouped_mm")
        if namespace != "aten" or has(full, "CUDA") or not (fused or has(full, "CPU")):
            continue
        op = getattr(getattr(torch.ops.aten, name), overload or "default")
        composite = has(full, "CompositeImplicitAutograd") and name != "silu_backward"
        if not (op.is_view or composite or name in ("set_", "is_set_to")):
            register(op, Kernel(op, _summing_in_fp32(op) if name in PRODUCTS else None))


def forward_bitsandbytes():
    for name in ("quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise"):
        op = getattr(torch.ops.bitsandbytes, name).default
        register(op, Kernel(op))
