"""What the drop-ins for TRL have in common: the reference's log-probabilities, and TRL's own record of metrics."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

from torch import Tensor
from trl.trainer.utils import use_adapter

from wholebatch.batching.shares import Window
from wholebatch.distributed.communicator import Communicator
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.transformers import WholeBatchMixin
from wholebatch.losses import causal_lm, logprobs
from wholebatch.objectives import Callback


class DropIn(WholeBatchMixin):
    """A subclass sets `_stands_for`, and has `_own_objective` and `_own_share`.

    A term of weight 0 is logged under its name, with its value on the global batch or the whole evaluation set.
    """

    ref_model: Any
    _metrics: dict[str, dict[str, list[float]]]
    _total_train_tokens: int

    @property
    def _logged(self) -> dict[str, list[float]]:
        """TRL's metrics in the present mode, for those that are not terms. It logs the mean of each list."""
        return self._metrics["train" if self.model.training else "eval"]

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's loop for predictions records means over batches, which would replace those over the data set."""
        output = super().evaluation_loop(*args, **kwargs)
        for name in [*self._logged]:
            if f"{kwargs.get('metric_key_prefix', 'eval')}_{name}" in output.metrics:
                del self._logged[name]
        return output

    def _count_tokens(self, tokens: int) -> None:
        """Add this process's to `num_tokens`. Every process calls it."""
        if self.model.training:
            self._total_train_tokens += sum(Communicator().all_gather_or_raise(tokens))
        self._logged["num_tokens"] = [self._total_train_tokens]

    def _reference(self, step: Step, batches: list[Any]) -> list[Tensor]:
        """The reference's log-probabilities, in the shape of each batch's `labels`. `step` is the policy's."""
        if self.ref_model is not None:
            return mapped(self._reference_step, self._reference_logprobs, batches)
        with _as_loaded(self.model) if hasattr(self.model, "disable_adapter") else nullcontext():
            return mapped(step, self._reference_logprobs, batches)

    @cached_property
    def _reference_step(self) -> Step:
        return Step(self.accelerator, self.ref_model, causal_lm(), **self._options)

    @cached_property
    def _reference_logprobs(self) -> Callback:
        """A callback of its own, since each is tuned to the model with its adapters in one state."""
        return logprobs.at(getattr(self, "temperature", 1.0))


def mapped(step: Step, fn: Callback, batches: list[Any]) -> list[Tensor]:
    """`step.map` of a value for each label, on all the batches together, and then for each of them apart."""
    found = step.map(fn, Window(batches))
    shapes = [batch["labels"].shape for batch in batches]
    parts = found.split([rows for rows, _ in shapes]) if batches else []
    return [part[:, :width] for part, (_, width) in zip(parts, shapes, strict=True)]


@contextmanager
def _as_loaded(model: Any) -> Iterator[None]:
    """PEFT freezes the adapter that it switches off. FSDP2 would keep it so, if it saw that in its first pass."""
    flags = {parameter: parameter.requires_grad for parameter in model.parameters()}

    def restore() -> None:
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)

    try:
        with use_adapter(model, "ref" if "ref" in model.peft_config else None):
            restore()
            yield
    finally:
        restore()
