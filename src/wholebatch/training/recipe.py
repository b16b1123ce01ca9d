"""What a training command adds to the shared loop: its data, its model and its objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from wholebatch._errors import RunError
from wholebatch.batching.columns import Columns
from wholebatch.batching.gather import gather
from wholebatch.batching.plan import divide, runs
from wholebatch.batching.shares import Rows
from wholebatch.data.tables import Table, read_table
from wholebatch.distributed.communicator import Communicator
from wholebatch.objectives import Callback, Objective
from wholebatch.step import Step
from wholebatch.training.card import Usage
from wholebatch.training.settings import Settings, flag

Example = dict[str, Any]
"""A row of a recipe's data set. Its `row` is its index in the table."""


@dataclass(frozen=True)
class LocalBatch:
    """One process's examples, ready for a step."""

    batch: Any
    tokens: int


@dataclass(frozen=True)
class Evaluator:
    """Runs the model without gradients, under any engine. Every process makes the same calls."""

    step: Step
    comm: Communicator
    between_batches: Callable[[], None]

    def mine(self, items: Sequence[Any], costs: Sequence[float] | None = None) -> list[Any]:
        """This process's part of `items`: a consecutive run, or else an equal part of `costs`."""
        rows = runs(len(items), self.comm.size) if costs is None else divide(costs, self.comm.size)
        return [items[row] for row in rows[self.comm.rank]]

    def load(self, dataset: Any, rows: range, costs: Sequence[float] | None = None) -> list[Example]:
        """This process's part of those rows of a data set. It loads no others."""
        self.between_batches()
        mine = self.mine(rows, costs)
        return dataset.__getitems__(mine) if mine else []

    def encode(self, callback: Callback, share: Rows) -> Any:
        """`callback(model, rows)` for the rows of all processes, in rank order, run in planned passes."""
        self.between_batches()
        device, mine = self.step.device, Columns.of(self.step.map(callback, share))
        with self.comm.propagate_errors():
            return gather({"": mine.to(device)}, self.comm, lambda _: device)[""].columns.tree

    def call(self, callback: Callback, batch: Any) -> Any:
        """`callback(model, batch)`. The batch must be the same on every process."""
        return self.step.call(callback, batch)


class Recipe(ABC):
    """Its constructor reads and checks the data, so that a bad file is reported before any model is loaded."""

    best: ClassVar[str | None] = None
    """The evaluation metric, higher being better, by which the best checkpoint is kept."""
    length: Sequence[int] | None = None
    """Each example's cost, by which a batch is divided among processes. The default is the length of `input_ids`."""
    dataset: Any
    """The examples to train on, once `load` has run."""

    def __init__(self, settings: Settings, comm: Communicator) -> None:
        self.settings, self.comm = settings, comm
        self.table: Table = read_table(settings.data, columns=settings.columns)
        held_out = settings.eval_data
        self.eval_table = read_table(held_out, split="eval", columns=settings.columns) if held_out else None
        self.tables = {"data": self.table, "eval_data": self.eval_table}
        """What each flag whose name ends in `data` has read. With any but the first, the run evaluates."""
        self.require_same_data()
        self.evaluations: list[dict[str, Any]] = []
        """The run's evaluations so far, each with its `step`."""

    @property
    def evaluates(self) -> bool:
        return any(table is not None for name, table in self.tables.items() if name != "data")

    def data_fingerprints(self) -> dict[str, str | None]:
        return {name: table.fingerprint if table else None for name, table in self.tables.items()}

    def require_same_data(self) -> None:
        """Processes divide the work on the `tables`, so all must have read the same rows."""
        if self.comm.size == 1:  # A wrong column need not wait for a large file's hash.
            return
        everyone = self.comm.all_gather_or_raise(self.data_fingerprints())
        for name in self.tables:
            if len({theirs[name] for theirs in everyone}) > 1:
                raise RunError(f"The processes read different data. Every machine needs the same {flag(name)}.")

    def gather(self, work: Callable[[int, int], Any]) -> list[Any]:
        """Every process's `work(rank, processes)`. It is for the constructor and `load`, which all run together."""
        return self.comm.all_gather_or_raise(work(self.comm.rank, self.comm.size))

    def preview(self) -> bool:
        """Do a dry run, if the flags ask for one, and say whether they did."""
        return False

    @abstractmethod
    def load(self, device: torch.device) -> nn.Module:
        """The model, with `requires_grad` set. The loop places it on the devices."""

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """Values or hashes that fix what the loaded model is given, by name. A run resumes only with the same."""

    @abstractmethod
    def objective(self) -> Objective: ...

    @abstractmethod
    def share(self, examples: list[Example], epoch: int) -> LocalBatch:
        """This runs in a thread, one step ahead. `examples` may be empty."""

    @abstractmethod
    def evaluate(self, evaluator: Evaluator) -> dict[str, float]:
        """`loss` and the task's metrics on the evaluation data. The model is in evaluation mode."""

    @abstractmethod
    def save(self, export: str, folder: Path) -> None:
        """Write the model for the ecosystem's own loader, and leave it unchanged. Only the first process does this."""

    @abstractmethod
    def usage(self, export: str) -> Usage:
        """What the model card in that folder says about loading it."""

    def exports(self, written: Collection[str]) -> list[str]:
        """The folders of models that a finished run has, given those that it has `written` before."""
        return ["model"]

    def baseline(self, evaluator: Evaluator) -> None:  # noqa: B027
        """Look at the model as it was before training, for `sections`. A resumed run does so again."""

    def sections(self, evaluator: Evaluator) -> Iterator[tuple[str, dict[str, Any]]]:
        """The report's extra sections after training: templates in `training/templates`, each with its `section`."""
        return iter(())

    def close(self) -> None:  # noqa: B027
        """Release whatever outlives the run, such as workers."""
