"""How large a pass should be, and how many graphs there is room for."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from wholebatch import module_tree
from wholebatch.batching import heap, memory
from wholebatch.batching.columns import ListUse
from wholebatch.batching.plan import Limits
from wholebatch.batching.shares import ELEMENTS_PER_TOKEN
from wholebatch.swaps import Swap

_PEAK = 1.5  # A pass's peak memory over what its graph holds: backward needs working space.
_KEPT = 0.8  # The part of the room that kept graphs may take. The rest is for the loss and the backward passes.
_CACHED_WEIGHTS = 256 << 20  # Each pass fetches a larger model from the host's main memory, so it pays to have fewer.
_LEAST_CUT = 128  # Tokens. An estimate of memory cuts no tree finer, since so small a graph is not what fills it.


@dataclass(frozen=True)
class _Fast:
    """A pass is fast once it has this many tokens or this much graph."""

    tokens: int
    graph_bytes: int
    padding: float
    """The fraction of those tokens that is worth as much as the fixed cost of a pass."""


# Past this size a CPU gains nothing in its matrix products, and loses by leaving its caches.
_HOST = _Fast(tokens=1024, graph_bytes=128 << 20, padding=1 / 16)
# A pass of a small model must be this large for its kernels to take longer than the host takes to launch them.
_ACCELERATOR = _Fast(tokens=16_384, graph_bytes=16 << 30, padding=1 / 16)


@dataclass(eq=False)
class MicroBatch:
    """One pass's input."""

    stream: str
    batch: Any
    rows: list[int] = field(default_factory=list)
    """Where its rows are in their part of the share."""
    part: int = -1
    tokens: int = 0
    longest: int = 0
    cuttable: bool = True
    reads: Sequence["MicroBatch"] = ()
    """In a tree, the earlier passes that hold its ancestors."""
    held: float = 0
    """The most bytes that passes of its tree carry on the device at a time."""
    on_host: bool = False
    """Whether what it carries waits in the host's memory."""
    divisible: bool = False
    """Whether a smaller pass could end inside a row."""
    is_dummy: bool = False
    """Borrowed rows of no weight, which keep a process in step with the others."""
    keys: Collection[Any] = ()
    """Those of its collated batch, before `InputSpec.prepare`."""
    lists: Collection[ListUse] = ()
    collated: dict[str, torch.Tensor] = field(default_factory=dict)
    """Its `input_ids`, mask and positions, before `InputSpec.prepare`."""
    reads_padding: str | None = None
    swaps: list[Swap] = field(default_factory=list)
    """Changes to the model for its forward and its backward pass."""


class MemoryBudget:
    """Chooses limits for passes. A graph's size is estimated from the model's shape until one has been measured.

    Sizes depend on no clock, so a run with dropout repeats exactly unless memory is what limits it.
    """

    def __init__(self, model: nn.Module, rows: int | None, tokens: int | None, memory: float | None) -> None:
        for argument, value in (("micro_rows", rows), ("micro_tokens", tokens), ("memory", memory)):
            if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or value < 1):
                raise ValueError(f"{argument} must be a number of at least 1, or None, not {value!r}.")
        self.given = Limits(rows or math.inf, tokens or math.inf)
        self._model, self._memory = model, memory
        self._estimate = _estimate_token_bytes(model)
        self._uncached = _weight_bytes(model) > _CACHED_WEIGHTS
        self._measured: dict[str, tuple[int, float]] = {}  # The longest row seen, and the bytes per token there.
        self._ceilings: dict[str, float] = {}  # What running out of memory has taught.
        self._keep_ceiling = math.inf
        self._trainable = -1
        self._running: MicroBatch | None = None
        self._heap: heap.HeapMonitor | None = None
        self._fast, self._room, self._kept, self._keepable = _HOST, 0.0, 0.0, 0.0
        self._graphs: dict[MicroBatch, float] = {}
        self._most_kept = 0.0
        self.reserved = 0.0
        self.uncut: Collection[str] = ()
        """The streams that are cut only where memory or a given limit demands it."""

    def begin(self, devices: Sequence[torch.device]) -> None:
        """Take stock before a step."""
        trainable = [parameter for parameter in module_tree.parameters(self._model) if parameter.requires_grad]
        if len(trainable) != self._trainable:
            self._trainable = len(trainable)
            self.forget()
        # The gradient of a half-precision parameter is also summed in fp32.
        gradients = sum(memory.held(parameter) * (3 if parameter.itemsize < 4 else 1) for parameter in trainable)
        self._room = memory.room(devices, self._memory) - gradients
        self._fast = _HOST if devices[0].type == "cpu" else _ACCELERATOR
        self._running, self._kept, self._keepable = None, 0.0, min(_KEPT * self._room, self._keep_ceiling)
        self.reserved, self._most_kept, self._graphs = 0.0, 0.0, {}
        self._heap = heap.HeapMonitor(self._room + gradients) if self._fast is _HOST else None

    def forget(self) -> None:
        """Drop what was learnt, because the model now builds other graphs."""
        self._measured.clear()
        self._ceilings.clear()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Learn nothing from the passes inside, which are not those of a real step."""
        before = dict(self._measured), dict(self._ceilings), self._keep_ceiling
        try:
            yield
        finally:
            self._measured, self._ceilings, self._keep_ceiling = before

    def fitting(self, stream: str, held: float = 0) -> float:
        """The most tokens that a pass has room for, beside `held` bytes."""
        fit = (self._room - held) / (_PEAK * max(self._token_bytes(stream), self._estimate / 32))
        return max(1, min(fit, self._ceilings.get(stream, math.inf)))

    def is_memory_bound(self, tokens: int) -> bool:
        """Whether some stream has no room for a pass of that many tokens, or of its longest row."""
        longest = {stream: longest for stream, (longest, _) in self._measured.items()} or {"": 0}
        return any(self.fitting(stream) < max(tokens, row) for stream, row in longest.items())

    def limits(self, stream: str, counted: bool) -> Limits:
        """`counted` says that the rows' lengths are real, not guessed."""
        ceiling = self._ceilings.get(stream, math.inf)
        if self.given.rows < math.inf or (counted and self.given.tokens < math.inf):
            return replace(self.given, tokens=min(self.given.tokens if counted else math.inf, ceiling))
        if stream in self.uncut:
            return Limits(tokens=self.fitting(stream))
        fast = self._fast_tokens(self._estimate if counted else max(self._token_bytes(stream), self._estimate / 32))
        return Limits(tokens=min(fast, self.fitting(stream)), padding=fast * self._fast.padding)

    def tree_limits(self, stream: str, size: int, depth: int, held: float) -> Limits:
        """For a tree of rows with `size` tokens in all, whose passes carry `held` bytes."""
        least = min(_LEAST_CUT, self._ceilings.get(stream, math.inf))
        most = min(self.given.tokens, size, max(1, int(max(least, self.fitting(stream, held)))))
        tokens = min(most, self._fast_tokens(self._estimate)) if self.given == Limits() else most
        return Limits(self.given.rows, tokens, row=min(most, depth))

    def offloads(self, held: float) -> bool:
        """Whether passes that carry that many bytes would leave an accelerator too little room to run."""
        return self._fast is not _HOST and held > max(_KEPT * self._room, _LEAST_CUT * self._estimate)

    def reserve(self, size: float) -> None:
        """Leave at least this many bytes free of kept graphs, for the rest of the step."""
        self.reserved = max(self.reserved, size)

    def tidy(self, coming: float = 0) -> None:
        """Before allocating that many bytes, which may not fit into what earlier tensors left."""
        if self._heap:
            self._heap.tidy(coming)

    def builds_graph(self, micro: MicroBatch) -> bool:
        """Whether a first pass should build its graph: to keep it, or to learn its size."""
        return self._unmeasured(micro) or self._fits(micro)

    def keeps(self, micro: MicroBatch) -> bool:
        """Whether the graph just built can stay until the backward passes."""
        if not self._fits(micro):
            return False
        graph = micro.tokens * self._token_bytes(micro.stream)
        self._graphs[micro], self._kept = graph, self._kept + graph
        self._most_kept = max(self._most_kept, self._kept)
        if graph and self._heap and self._heap.full(_PEAK * graph):
            self._keepable = 0.0
            if self._keep_ceiling == math.inf:  # Or each later step would keep one graph more before it noticed.
                self._keep_ceiling = self._kept + (_PEAK - 1) * graph
        return True

    def release(self, micro: MicroBatch) -> None:
        """After a pass's backward, which frees its graph."""
        self._kept -= self._graphs.pop(micro, 0)

    @contextmanager
    def watch(self, micro: MicroBatch) -> Iterator[None]:
        """Surrounds a forward pass, and measures its graph if the rows are the longest so far."""
        self._running = micro
        self.tidy()
        if not (torch.is_grad_enabled() and self._unmeasured(micro)):
            yield
            return
        with memory.graph_bytes(self._model, int(micro.tokens * self._estimate)) as storages:
            yield
        self._measured[micro.stream] = micro.longest, sum(storages.values()) / max(1, micro.tokens)

    def shrink(self) -> bool:
        """Use less from now on, after running out of memory. False if there is nothing left to give up."""
        micro = self._running
        if self._most_kept:
            self._keep_ceiling = self._most_kept / 2 if self._keep_ceiling == math.inf else 0
            return True
        if micro is None or (len(micro.rows) < 2 and not micro.divisible):
            return False
        if self._ceilings.get(micro.stream, math.inf) <= 1:
            return False
        self._ceilings[micro.stream] = min(micro.tokens, self._ceilings.get(micro.stream, math.inf)) // 2
        return True

    def _fast_tokens(self, token_bytes: float) -> float:
        scale = max(2 if self._uncached else 1, torch.get_num_threads() // 2) if self._fast is _HOST else 1
        return max(self._fast.tokens * scale, self._fast.graph_bytes // token_bytes)

    def _unmeasured(self, micro: MicroBatch) -> bool:
        return micro.longest > self._measured.get(micro.stream, (-1, 0))[0]

    def _token_bytes(self, stream: str) -> float:
        return self._measured.get(stream, (0, self._estimate))[1]

    def _fits(self, micro: MicroBatch) -> bool:
        graph = micro.tokens * self._token_bytes(micro.stream)
        reserved = self.reserved + (micro.held and micro.held + graph)  # In a tree, a pass like it will read it.
        return graph == 0 or self._kept + _PEAK * graph <= min(self._keepable, _KEPT * self._room - reserved)


def _weight_bytes(model: nn.Module) -> int:
    return sum(map(memory.held, model.parameters()))


def _estimate_token_bytes(model: nn.Module) -> float:
    """A graph holds about one and a half times the inputs and outputs of its linear and convolutional layers."""
    total, places = 0.0, None
    for module in model.modules():
        wraps = hasattr(module, "base_layer") or hasattr(module, "token_adapter")
        if wraps or isinstance(module, nn.Embedding | nn.EmbeddingBag):
            continue
        # Not `module.weight`, which would run a parametrization, and move a spectral norm.
        computed = is_parametrized(module)
        weight = max(module.parameters(), key=Tensor.dim, default=None) if computed else getattr(module, "weight", None)
        repeats = 1.0
        if isinstance(module, nn.modules.conv._ConvNd):
            # A token's worth of pixels or samples is many places, at each of which the layer runs.
            places = places or ELEMENTS_PER_TOKEN / module.in_channels
            places *= math.prod(module.stride) ** (1 if module.transposed else -1)
            repeats = max(1, places)
        elif places and isinstance(module, nn.MaxPool2d | nn.AvgPool2d):
            places /= math.prod(nn.modules.utils._pair(module.stride))
        if isinstance(weight, Tensor) and (isinstance(module, nn.Linear) or weight.ndim >= 2):
            width = module.in_features + module.out_features if isinstance(module, nn.Linear) else sum(weight.shape[:2])
            total += repeats * width * max(2, weight.element_size())
    return max(1024, 1.5 * total)
