"""A trainer's evaluation loss as that of the whole data set, not a mean over its batches."""

from collections.abc import Callable, Mapping
from itertools import chain
from statistics import fmean
from typing import Any

from wholebatch.batching.columns import Columns
from wholebatch.distributed.communicator import Communicator
from wholebatch.integrations.loaders import Unrepeated, Windows
from wholebatch.integrations.transformers._choice import Choice
from wholebatch.integrations.transformers._refusals import require_predictable
from wholebatch.terms import Result


def evaluate(
    trainer: Any, loader: Any, choose: Callable[[list[Any]], Choice], labelled: bool, predicts: bool
) -> tuple[dict[str, float], int]:
    """The loss with its terms, and the number of rows. Nothing if the batches have no labels.

    `predicts` says that the trainer's own loop runs too, and shows the progress.
    """
    comm, rows = Communicator(), 0
    results: list[Result] = []
    held: list[Any] = []
    windows = iter(Windows(Unrepeated(loader, for_trainer=True), 1))
    first = next(windows, None)
    if predicts:
        require_predictable(trainer, first or [])
    if first is None or not any(comm.all_gather_or_raise(labelled or any(_has_loss(trainer, x) for x in first))):
        return {}, 0
    choice = choose(first)
    for window in chain([first], windows):
        rows += sum(Columns.of(batch).size for batch in window)
        if trainer._evaluates_at_once or (results and choice.spans_batches(results[0])):
            held += window
        else:
            results.append(choice.evaluate(window))
        if not predicts:
            trainer.control = trainer.callback_handler.on_prediction_step(trainer.args, trainer.state, trainer.control)
    if not results or choice.spans_batches(results[0]):
        results = [choice.evaluate(first + held if results else held)]
    return _means(results), sum(comm.all_gather_or_raise(rows))


def _has_loss(trainer: Any, batch: Any) -> bool:
    if not isinstance(batch, Mapping):
        return True
    if names := trainer.label_names:
        return all(batch.get(name) is not None for name in names)
    return bool(batch.get("return_loss", trainer.can_return_loss))


def _means(results: list[Result]) -> dict[str, float]:
    """The loss and its terms over all the batches, each term weighted by its counts."""
    terms = {}
    for name in dict.fromkeys(name for result in results for name in result.terms):
        counted = [result for result in results if result.counts.get(name)]
        if counted:
            terms[name] = fmean([result.terms[name] for result in counted], [result.counts[name] for result in counted])
    weights = results[0].weights
    loss = sum(weights.get(name, 1) * value for name, value in terms.items() if weights.get(name, 1))
    return terms | {"loss": loss if terms else float("nan")}
