"""What a tuned objective tells the planner about one stream."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from wholebatch.batching.tree import Shared


class Carrying(NamedTuple):
    """The result of a pass of a tree, with tensors for the passes that read it."""

    value: Any
    state: Mapping[Any, Tensor]


@dataclass(frozen=True)
class InputSpec:
    """How a stream's micro-batches are prepared, and what their rows cost. By default they run as they are collated.

    >>> trimmed = wb.InputSpec("trimmed", prepare=lambda micro: int(micro["attention_mask"].sum(1).max()))
    >>> mean = wb.Mean(lambda model, width: print(width) or 0.0, lambda width: 1, spec=trimmed)
    >>> mask = torch.tensor([[1, 0, 0, 0], [1, 1, 1, 1], [1, 1, 0, 0]])
    >>> _ = wb.Step(torch.nn.Linear(1, 1), mean, micro_tokens=4).evaluate({"attention_mask": mask})
    4
    2
    """

    padding: Literal["kept", "trimmed", "packed"] = "kept"
    """What a row costs: its collated batch's width, the last attended position in its pass, or its attended tokens."""
    prepare: Callable[[Any], Any] = lambda micro: micro
    """Makes that true: from each collated micro-batch, what the callbacks will see, with tensors of any shape.

    It runs on the host before any pass, so index arithmetic here stalls no GPU. It may run in another thread during the
    step before, so it must neither edit its argument nor depend on the model's mode."""
    group_size: int = 1
    """Each run of that many rows stays in one pass, in order."""
    lockstep: bool = False
    """Every process gets equally many passes, for callbacks that communicate."""
    sharing: Callable[[], Callable[[list[Any]], Shared | None] | None] = lambda: None
    """What makes a prefix tree of a share's collated batches, in the model's present mode.

    A pass of the tree is `callback(model, prepared, *earlier)`, with the `Carrying` of each pass that it reads."""
    after_collate: Callable[[Any], Any] = lambda micro: micro
    """Applied before `prepare` to what `Rows` has collated, to undo what depends on which rows met in the pass."""
    reads_padding: Callable[[Any], str | None] = lambda micro: None
    """Says in a sentence why the result of a collated micro-batch depends on how far it is padded, if it does. The
    step then refuses `Rows` whose passes differ in width."""
    mixes_rows: bool = False
    """A row's result depends on the other rows of its pass. The step then refuses any batch of several passes."""
    alone: bool = False
    """Any padding changes a row's result, so `Rows` gives each row a pass of its own."""
