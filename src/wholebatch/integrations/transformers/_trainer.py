"""The mixin: the trainer keeps its loop, and each optimizer step's batches go to the engine together."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import fmean
from typing import Any, ClassVar, Literal

import torch
import transformers
from torch import Tensor, nn

from wholebatch.batching import pytree
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.transformers import _refusals as refusals
from wholebatch.integrations.transformers._choice import Choice
from wholebatch.integrations.transformers._evaluation import evaluate
from wholebatch.integrations.transformers._refusals import is_stock, is_trl
from wholebatch.integrations.transformers.feeding import EachRowOnce, NoRows, blank
from wholebatch.objectives import Objective
from wholebatch.swaps import swapped
from wholebatch.terms import Result


class WholeBatchMixin(EachRowOnce):
    """Gives each optimizer step the gradient of one pass over all its batches, on all processes.

    It goes first among the bases: `class Trainer(WholeBatchMixin, trl.SFTTrainer)`.

    Args:
        objective: Replaces `compute_loss`. Without it, the loss is the trainer's own, whose denominator is known for
            the stock heads and verified on the first batch for any other.
        micro_rows, micro_tokens, memory, batch_norm: As for `wholebatch.Step`.
    """

    accelerator: Any
    args: Any
    callback_handler: Any
    compute_metrics: Any
    data_collator: Any
    model: nn.Module
    model_wrapped: nn.Module
    optimizer: Any
    prediction_step: Any
    _prepare_input: Any
    _prepare_inputs: Any

    _stands_for: ClassVar[type] = transformers.Trainer
    """The trainer whose `training_step` and loss this class takes the place of, so that neither is refused."""
    _evaluates_at_once = False
    """`_own_share` needs all the batches of an evaluation together."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(WholeBatchMixin)]:
            raise TypeError(f"WholeBatchMixin must come before the trainer among the bases of {cls.__name__}.")

    def __init__(
        self,
        *args: Any,
        objective: Objective | None = None,
        micro_rows: int | None = None,
        micro_tokens: int | None = None,
        memory: float | None = None,
        batch_norm: Literal["exact", "per-pass"] = "exact",
        **kwargs: Any,
    ) -> None:
        if not isinstance(objective, Objective | None):
            raise TypeError(f"The objective must be a Mean, a Coupled or from wholebatch.losses, not {objective!r}.")
        refusals.require_exact_class(type(self), WholeBatchMixin, self._stands_for, objective is not None)
        self._objective = objective
        self._options: dict[str, Any] = {"micro_rows": micro_rows, "micro_tokens": micro_tokens, "memory": memory}
        self._options["batch_norm"] = batch_norm
        self._choice: Choice | None = None
        self._window: list[Any] = []
        self._calls, self._fit = 0, False
        self._terms: dict[str, list[float]] = defaultdict(list)
        super().__init__(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        refusals.require_exact_options(self)
        self._choice, self._window = None, []
        self._terms.clear()
        # Trainer would make the global batch smaller. Smaller passes keep it.
        self._fit = self.args.auto_find_batch_size
        guarded = partial(self._guarded, self.training_step)
        with swapped([(self, "training_step", guarded), (self.args, "auto_find_batch_size", False)]):
            return super().train(*args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        """Older loops step only after `num_batches`, and would carry the end of an unsized epoch into the next."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        return batches + [NoRows(blank(batches[-1])) for _ in range(len(batches), num_batches) if batches], None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Collect batches. The last call of an optimizer step runs them all, and returns their loss."""
        self._calls += 1
        if not isinstance(inputs, NoRows):
            self._window.append(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._window = self._window, []
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        choice = self._choose(batches)
        with getattr(self, "maybe_activation_offload_context", nullcontext()):  # TRL's.
            result = choice.backward(batches)
        for name, value in result.terms.items():
            if name != "loss" and result.counts[name]:
                self._terms[name].append(value)
        # Trainer leaves NaN out of the logged mean, in which a step without targets must not count as 0.
        return torch.tensor(result.loss if any(result.counts.values()) else torch.nan, device=self.args.device)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update({name: fmean(values) for name, values in self._terms.items()})
            self._terms.clear()
        super().log(logs, *args, **kwargs)  # type: ignore[misc]

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._loading():
            return super().get_eval_dataloader(*args, **kwargs)  # type: ignore[misc]

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The trainer's own loop for predictions, and one more over the data for the true mean of the loss."""

        def stock(loader: Any) -> Any:
            loop = super(WholeBatchMixin, self).evaluation_loop  # type: ignore[misc]
            return loop(loader, description, prediction_loss_only, ignore_keys, metric_key_prefix)

        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        own = self._objective is None and not (is_stock(self.prediction_step) or is_trl(self.prediction_step))
        name = f"{metric_key_prefix}_loss"
        with swapped([(self, "gather_function", self.gather_function)]):  # type: ignore[attr-defined]
            output = stock(dataloader if own else [])  # Even without batches it prepares the model.
        if own and name not in output.metrics:
            return output
        self.callback_handler.eval_dataloader = dataloader
        # Data to predict on need not have what an objective reads.
        labelled = description != "Prediction" if self._objective else bool(refusals.preference_loss(type(self)))
        means, rows = evaluate(self, dataloader, self._choose, labelled, predicts=own or not loss_only)
        if own and means:
            means["loss_by_batch"] = output.metrics[name]
        elif not own:
            output = output._replace(num_samples=rows) if means and loss_only else stock(dataloader)
        output.metrics.update({f"{metric_key_prefix}_{term}": value for term, value in means.items()})
        return output

    def _own_objective(self, batches: list[Any]) -> Objective | None:
        """A subclass's form of the trainer's loss, or None for the mixin's. All processes must answer alike.

        Here and in `_own_share`, `batches` are this process's as the loader gave them, and there may be none.
        """
        return None

    def _own_share(self, step: Step, batches: list[Any]) -> Any:
        """What `step` gets under `_own_objective`. Every process calls it once for each step or evaluation batch."""
        raise NotImplementedError

    def _own_result(self, result: Result) -> None:
        """Follows each `_own_share`. The terms need nothing here: they are logged under their names."""

    def _on_host(self, batch: Any) -> Any:
        """`_prepare_inputs(batch)`, but left on the host, where cutting it does not wait for the device."""
        if not (is_stock(self._prepare_inputs) and is_stock(self._prepare_input) and len(batch)):
            return self._prepare_inputs(batch)

        def cast(_: pytree.Path, leaf: Any) -> Any:
            floating = isinstance(leaf, Tensor) and pytree.is_continuous(leaf)
            return leaf.to(self._prepare_input(leaf.new_empty(0)).dtype) if floating else leaf

        return pytree.rebuild(batch, cast)

    def _choose(self, batches: list[Any]) -> Choice:
        """For the model as it is wrapped now. What an evaluation chose is not trusted in training."""
        choice = self._choice
        if choice is None or choice.model is not self.model_wrapped or self.model.training > choice.training:
            if self.compute_metrics is not None:
                refusals.require_predictable(self, batches)
            choice = self._choice = Choice(self, batches, self._objective, self._options, self._fit)
        return choice

    def _guarded(
        self, training_step: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        """A subclass's `training_step` gets only real batches, and must hand each of them on."""
        if isinstance(inputs, NoRows):
            return WholeBatchMixin.training_step(self, model, inputs)
        calls, loss = self._calls, training_step(model, inputs, *args, **kwargs)
        if self._calls != calls + 1:
            raise ValueError(
                f"{type(self).__name__}.training_step must call super().training_step once, and leave the backward "
                "pass to it. Move the loss into compute_loss, or pass objective=."
            )
        return loss

    def _loading(self) -> AbstractContextManager[Any]:
        """An objective may read columns that the model's `forward` does not name. Padding collators reject some."""
        pads = is_stock(self.data_collator) and self.data_collator is not transformers.default_data_collator
        return swapped([] if self._objective is None or pads else [(self.args, "remove_unused_columns", False)])


class Trainer(WholeBatchMixin, transformers.Trainer):
    """`transformers.Trainer`, with the exact step and the arguments of `WholeBatchMixin`."""
