"""What a pass does with padding, which decides what a row costs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class InputSpec:
    """How an objective runs one stream.

    `padding` tells the planner what a pass costs. `kept`: every row of a collated batch is as wide as the batch.
    `trimmed`: as wide as the last attended position in the pass. `packed`: only its attended tokens.

    `prepare` makes that true. It gets each collated micro-batch once, on the host and before any pass, and returns
    what the callbacks will see. Index arithmetic belongs here, where it does not stall a GPU. It must not edit its
    argument. Tensors in its result are moved to the device, and need not be row-aligned.
    It may run in another thread while the step before runs, so it must not depend on the model's mode.

    `sharing()` is None, or, if the model as it now is allows that, a `prepare` under which packed rows that begin alike
    run their common tokens once. `width` then gives the tokens of a prepared pass.

    `lockstep` gives every process equally many passes, for callbacks that communicate.
    """

    padding: Literal["kept", "trimmed", "packed"] = "kept"
    prepare: Callable[[Any], Any] = lambda micro: micro
    lockstep: bool = False
    sharing: Callable[[], Callable[[Any], Any] | None] = lambda: None
    width: Callable[[Any], int] = lambda prepared: 0
