"""The mixin: the trainer keeps its loop, and each optimizer step's batches go to the engine together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from statistics import fmean
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from wholebatch._errors import notice
from wholebatch._patch import swapped
from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns
from wholebatch.batching.shares import Window
from wholebatch.distributed.communicator import Communicator
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.loaders import Unrepeated, Windows
from wholebatch.integrations.transformers._heads import Choice, choose, is_stock
from wholebatch.integrations.transformers._verify import UnknownLoss
from wholebatch.integrations.transformers.feeding import EachRowOnce, NoRows, blank
from wholebatch.objectives import Objective
from wholebatch.terms import Result


class WholeBatchMixin(EachRowOnce):
    """Gives each optimizer step the gradient of one pass over all its batches, on all processes.

    It goes first among the bases: `class Trainer(WholeBatchMixin, trl.SFTTrainer)`.

    Args:
        objective: Replaces `compute_loss`. Without it, the loss is the trainer's own, whose denominator is known for
            the stock heads and verified on the first batch for any other.
        micro_rows, micro_tokens, memory: As for `wholebatch.Step`.
    """

    accelerator: Any
    args: Any
    callback_handler: Any
    control: Any
    data_collator: Any
    model: nn.Module
    model_wrapped: nn.Module
    optimizer: Any
    state: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(WholeBatchMixin)]:
            raise TypeError(f"WholeBatchMixin must come before the trainer among the bases of {cls.__name__}.")
        for base in order[order.index(WholeBatchMixin) + 1 :]:
            if "training_step" in vars(base) and not is_stock(base.training_step):  # type: ignore[attr-defined]
                notice(f"WholeBatchMixin replaces {base.__name__}.training_step, which will not run.")

    def __init__(
        self,
        *args: Any,
        objective: Objective | None = None,
        micro_rows: int | None = None,
        micro_tokens: int | None = None,
        memory: float | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(objective, Objective | None):
            raise TypeError(f"The objective must be a Mean, a Coupled or from wholebatch.losses, not {objective!r}.")
        self._objective = objective
        self._limits: dict[str, Any] = {"micro_rows": micro_rows, "micro_tokens": micro_tokens, "memory": memory}
        self._chosen: tuple[nn.Module, Choice, Step] | None = None
        self._window: list[Any] = []
        self._terms: dict[str, list[float]] = defaultdict(list)
        super().__init__(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._chosen, self._window = None, []
        self._terms.clear()
        return super().train(*args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        """Older loops step only after `num_batches`, and would carry the end of an unsized epoch into the next."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        return batches + [NoRows(blank(batches[-1])) for _ in range(len(batches), num_batches) if batches], None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Collect batches. The last call of an optimizer step runs them all, and returns their loss."""
        if not isinstance(inputs, NoRows):
            self._window.append(_prepared(self, inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._window = self._window, []
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        step, share = self._step(batches)
        with getattr(self, "maybe_activation_offload_context", nullcontext()):  # TRL's.
            result = step.backward(share)
        for name, value in _extra_terms(result.terms).items():
            if result.counts[name]:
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

        if self._objective is None and not is_stock(self.prediction_step):  # type: ignore[attr-defined]
            return stock(dataloader)
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        output = stock([] if loss_only else dataloader)  # Even without batches it prepares the model.
        self.callback_handler.eval_dataloader = dataloader
        # Data to predict on need not have what an objective reads.
        labelled = self._objective is not None and description != "Prediction"
        try:
            results, rows = self._evaluate_batches(dataloader, labelled, progress=loss_only)
        except UnknownLoss as error:
            notice(f"The evaluation loss is a mean over batches. {error}")
            results, rows = [], 0
        if not results:
            return stock(dataloader) if loss_only else output
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in _means(results).items()})
        return output._replace(num_samples=rows) if loss_only else output

    def _evaluate_batches(self, loader: Any, labelled: bool, progress: bool) -> tuple[list[Result], int]:
        """The result of each batch of all processes, and the number of rows. Nothing if there are no labels."""
        comm, results, rows = Communicator(), [], 0
        windows = iter(Windows(Unrepeated(loader, on_host=True), 1))
        first = next(windows, Window())
        if not any(comm.all_gather_or_raise(any(labelled or self._has_loss(batch) for batch in first))):
            return [], 0
        for window in chain([first], windows):
            step, share = self._step([_prepared(self, batch) for batch in window])
            results.append(step.evaluate(share))
            rows += sum(Columns.of(batch).size for batch in window)
            if progress:
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        return results, sum(comm.all_gather_or_raise(rows))

    def _has_loss(self, batch: Any) -> bool:
        names = self.label_names  # type: ignore[attr-defined]
        if names and all(batch.get(name) is not None for name in names):
            return True
        return not names and bool(batch.get("return_loss", self.can_return_loss))  # type: ignore[attr-defined]

    def _step(self, batches: list[Any]) -> tuple[Step, Window]:
        """The step for the model as it is wrapped now, and `batches` as its share."""
        model = self.model_wrapped
        if self._chosen is None or self._chosen[0] is not model:
            choice = choose(self, batches, limited=any(self._limits.values()))
            self._chosen = model, choice, Step(self.accelerator, model, choice.objective, **self._limits)
        _, choice, step = self._chosen
        return step, Window(map(choice.share, batches))

    def _loading(self) -> AbstractContextManager[Any]:
        """An objective may read columns that the model's `forward` does not name. Padding collators reject some."""
        pads = is_stock(self.data_collator) and self.data_collator is not transformers.default_data_collator
        return swapped([] if self._objective is None or pads else [(self.args, "remove_unused_columns", False)])


class Trainer(WholeBatchMixin, transformers.Trainer):
    """`transformers.Trainer`, with the exact step and the arguments of `WholeBatchMixin`."""


def _prepared(trainer: Any, batch: Any) -> Any:
    """`trainer._prepare_inputs(batch)`, but left on the host, where cutting it does not wait for the device."""
    if not (is_stock(trainer._prepare_inputs) and is_stock(trainer._prepare_input) and len(batch)):
        return trainer._prepare_inputs(batch)

    def cast(_: pytree.Path, leaf: Any) -> Any:
        floating = isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())
        return leaf.to(trainer._prepare_input(leaf.new_empty(0)).dtype) if floating else leaf

    return pytree.rebuild(batch, cast)


def _extra_terms(terms: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in terms.items() if name != "loss"}


def _means(results: list[Result]) -> dict[str, float]:
    """The loss and its terms over all the batches, each term weighted by its counts."""
    terms = {}
    for name in dict.fromkeys(name for result in results for name in result.terms):
        counted = [result for result in results if result.counts.get(name)]
        if counted:
            terms[name] = fmean([result.terms[name] for result in counted], [result.counts[name] for result in counted])
    weights = results[0].weights
    loss = sum(weights.get(name, 1) * value for name, value in terms.items() if weights.get(name, 1))
    return _extra_terms(terms) | {"loss": loss if terms else float("nan")}
