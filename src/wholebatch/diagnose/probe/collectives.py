"""Seeing every collective, by standing in front of its kernel in torch's dispatcher.

Wrapping `torch.distributed` would miss those that C++ issues, such as DDP's, and a communication hook would change
how DDP reduces.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .inputs import tensors
from .patching import around
from .timeline import Timeline

_KINDS = {
    "all-reduce": ("allreduce_", "allreduce_coalesced_"),
    "all-gather": ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    "reduce-scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    "all-to-all": ("alltoall_", "alltoall_base_"),
    "broadcast": ("broadcast_",),
    "rooted": ("reduce_", "gather_", "scatter_"),
    "barrier": ("barrier", "monitored_barrier_"),
    "send": ("send",),
    "receive": ("recv_", "recv_any_source_"),
}
_KEY = torch._C.DispatchKey.BackendSelect
_libraries: list[torch.library.Library] = []  # a library's kernels live only as long as it does


class Collectives:
    """Records an `issue` and, where the back end tells, a `finish` for each collective, named alike on all ranks."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.forbidden = False
        """Other ranks would not answer, so raise instead of hanging."""
        self.inside_model = False
        """The model's own forward pass communicates, so it is sharded or normalises across ranks."""
        self._issued: Counter[str] = Counter()

    def run(self, kind: str, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
        if self.forbidden:
            raise RuntimeError("A pass that only measures scaling may not communicate.")
        timeline = self.timeline
        if timeline.muted or not isinstance(arguments["process_group"], torch.ScriptObject):
            return call()
        record = self._describe(kind, arguments)
        self.inside_model |= kind != "broadcast" and "forward" in timeline.phases
        timeline.add("issue", record, current_stream=True)
        with timeline.span("stall"):
            result = call()

        def finish(future: Any = None) -> None:
            # The callback of a GPU future runs at once, on a stream that waits for the collective.
            timeline.add("finish", record["name"], current_stream=True)

        if result is None or (timeline.clock.streams and arguments.get("async_op") is False):
            finish()
        else:
            with contextlib.suppress(RuntimeError, AttributeError):  # not every kind of work has a future
                work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
                work.get_future().add_done_callback(finish)
        return result

    def _describe(self, kind: str, arguments: dict[str, Any]) -> dict[str, Any]:
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        channel = str(group.group_name)
        if kind in ("send", "receive"):
            channel += f" {arguments.get('src', group.rank())}>{arguments.get('dst', group.rank())} {arguments['tag']}"
        self._issued[channel] += 1
        sides = [[t for _, t in tensors(value) if not t.is_sparse] for value in arguments.values()]
        payload = [] if kind == "barrier" else max(sides, key=lambda side: sum(t.numel() for t in side))
        size = sum(t.numel() * t.element_size() for t in payload)
        ring = 1 - 1 / group.size()
        # Gloo's reduce-scatter is an all-reduce of which each rank keeps a part.
        scatter = 2 * ring if payload and payload[0].is_cpu else ring
        sent = {"all-reduce": 2 * ring, "reduce-scatter": scatter, "all-gather": ring, "all-to-all": ring}
        return {
            "name": f"{channel} #{self._issued[channel]}",
            "kind": kind,
            "elements": sum(t.numel() for t in payload),
            "bytes": size,
            "sent": size * sent.get(kind, 1),
        }


def install(current: Callable[[], Collectives]) -> None:
    """Route every collective through `current().run`, and time every way of waiting for one."""
    if not dist.is_available():
        return

    def timed(phase: str) -> Callable[..., Any]:
        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            with current().timeline.span(phase):
                return original(*args, **kwargs)

        return wrapper

    def collective(kind: str, names: list[str], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return current().run(kind, dict(zip(names, args, strict=False), **kwargs), lambda: call(*args, **kwargs))

    def with_timed_hook(register: Callable[..., Any], model: Any, state: Any, hook: Callable[..., Any]) -> Any:
        def timed_hook(state: Any, bucket: Any) -> Any:
            return timed("communication")(hook, state, bucket)

        return register(model, state, functools.wraps(hook)(timed_hook))

    for kind, names in _KINDS.items():
        for name in filter(functools.partial(hasattr, torch.ops.c10d), names):
            parameters = [argument.name for argument in getattr(torch.ops.c10d, name).default._schema.arguments]
            _intercept("c10d", name, functools.partial(collective, kind, parameters))
    _intercept("_c10d_functional", "wait_tensor", timed("communication"))
    around(dist.Work, "wait", timed("communication"))
    around(dist, "_broadcast_coalesced", timed("communication"))  # DDP's buffers, awaited in C++
    around(torch.nn.parallel.DistributedDataParallel, "register_comm_hook", with_timed_hook)
    around(torch.futures.Future.__base__, "wait", timed("stall"))
    around(torch.cuda.Stream, "wait_event", timed("stall"))  # how FSDP waits for its side streams


def _intercept(namespace: str, name: str, wrapper: Callable[..., Any]) -> None:
    operator = getattr(getattr(torch.ops, namespace), name).default

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(operator.redispatch, keys.remove(_KEY)), *args, **kwargs)

    _libraries.append(torch.library.Library(namespace, "IMPL"))
    _libraries[-1].impl(name, kernel, _KEY.name, with_keyset=True)
