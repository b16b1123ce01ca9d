"""The training loop that all recipes share."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from wholebatch._errors import InputError, RunError, notice
from wholebatch._patch import swapped
from wholebatch.batching.sampling import Batches
from wholebatch.distributed.communicator import Communicator, out_of_memory
from wholebatch.distributed.launch import init
from wholebatch.models import loading
from wholebatch.step import Step
from wholebatch.terms import Result
from wholebatch.training import capacity, card, files, report
from wholebatch.training.checkpoints import Checkpoint, Checkpoints
from wholebatch.training.console import Console
from wholebatch.training.fingerprint import RunFingerprint
from wholebatch.training.nonfinite import bisect_nonfinite_rows
from wholebatch.training.optimizers import learning_rate, make_optimizer
from wholebatch.training.outputs import Outputs
from wholebatch.training.prefetcher import Item, Prefetcher
from wholebatch.training.processes import Interruption
from wholebatch.training.recipe import Evaluator, Recipe
from wholebatch.training.settings import Settings
from wholebatch.training.trackers import Trackers

_MOST_SKIPS = 3  # Steps in a row that may be skipped as not finite.
_LEAST_SCALE = 2.0**-8  # Of the loss in fp16.
_USEFUL_TOKENS = 256  # A smaller pass wastes more than recomputing costs.


class _DeadEnd(RunError):
    """The run needs other settings or data, which its folder must then accept."""


def train(settings: Settings, choose: Callable[[Any], type[Recipe]]) -> int:
    """Run a recipe to its end, or to a signal, and return the exit code."""
    device = init()
    loading.spread(settings).prepare(device)
    comm = Communicator()
    if settings.precision is None:
        settings.precision = (
            "fp32" if device.type == "cpu" else "bf16" if torch.cuda.is_bf16_supported(False) else "fp16"
        )
    console, outputs = Console(speaks=comm.rank == 0), Outputs(settings.out)
    with console.listening(), ExitStack() as held:
        with comm.propagate_errors():
            recipe = held.enter_context(closing(choose(settings)(settings, comm)))
            prints = comm.all_gather_or_raise({name: x.fingerprint if x else None for name, x in recipe.tables.items()})
        if any(theirs != prints[0] for theirs in prints):
            raise RunError("The processes read different data. Every machine needs the same --data and --eval-data.")
        if recipe.preview():
            return 0
        identity = RunFingerprint(settings, prints[0])
        comm.run_on_rank0(lambda: held.enter_context(outputs.locked()))
        earlier = comm.run_on_rank0(lambda: outputs.earlier(identity))
        run = Run(recipe, device, console, outputs, held.enter_context(Trackers()))
        if not run.resume(earlier):
            console.say(f"This run has already finished. Its model is in {settings.out / 'model'}")
            return 0
        comm.run_on_rank0(lambda: outputs.record(identity, run.total))
        try:
            signal = run.train()
        except _DeadEnd:
            if comm.rank == 0:
                outputs.record(identity, run.total, failed=True)
            raise
        if signal:
            console.say(f"Stopped after step {run.done}. The same command resumes from there.")
            return 128 + signal
        run.finish()
        comm.run_on_rank0(lambda: outputs.record(identity, run.total, finished=True))
        for name in [*run.exports, "report.html"]:
            console.say(f"{Path(name).stem.capitalize() + ':':8}{settings.out / name}")
    return 0


class Run:
    """Every process makes the same calls. Only the first one writes."""

    def __init__(
        self, recipe: Recipe, device: torch.device, console: Console, outputs: Outputs, trackers: Trackers
    ) -> None:
        self.recipe, self.console, self.outputs, self.trackers = recipe, console, outputs, trackers
        self.settings, self.comm = settings, comm = recipe.settings, recipe.comm
        torch.manual_seed(settings.seed)
        with comm.propagate_errors(), capacity.explained(settings, "the model's weights"):
            model = recipe.load(device).train()
            capacity.require_room(settings, model, device, comm.size)
            comm.all_gather_or_raise(None)
        self.stored_rates = loading.set_dropout(model, settings.dropout)
        optimizer = partial(make_optimizer, settings)
        with capacity.explained(settings, "the model's weights and gradients"):
            self.strategy = loading.spread(settings).strategy(model, optimizer, device, settings.precision or "", comm)
        self.step = Step(
            self.strategy.model,
            recipe.objective(),
            micro_tokens=settings.micro_tokens,
            memory=settings.memory_bytes,
            scaler=self.strategy.scaler,
            fast=settings.fast,
        )
        self.timer = comm.timer = self.step.timer
        self.batches = Batches(
            recipe.dataset,
            settings.batch_size,
            list,
            seed=settings.seed,
            shuffle=settings.shuffle,
            length=recipe.length,
        )
        self.total = settings.total_steps(len(self.batches))
        self.exports = recipe.exports()
        self.evaluates = any(table is not None for name, table in recipe.tables.items() if name != "data")
        self.checkpoints = Checkpoints(settings.out / "checkpoints", comm)
        self.timings = report.Timings(device, model, sharded=self.step.lockstep)
        self.done = self.skips = 0
        self.position = self.batches.state_dict()
        self.may_checkpoint = settings.checkpointing != "off"

    def resume(self, earlier: dict[str, Any] | None) -> bool:
        """Go back to the newest checkpoint, if there is one. False if nothing is left to do."""
        finished = earlier is not None and earlier["finished"]
        missing = self.comm.run_on_rank0(
            lambda: [name for name in self.exports if not (self.settings.out / name).is_dir()]
        )
        if earlier and earlier["steps"] == self.total and finished and not missing:
            return False
        if checkpoint := self.checkpoints.newest():
            self._check_rows(checkpoint)
        if earlier and earlier["steps"] != self.total and (checkpoint or finished):
            self._check_new_length(earlier["steps"], checkpoint)
        elif finished and "model" not in missing and (checkpoint is None or checkpoint.step < self.total):
            raise InputError(
                f"The run in {self.settings.out} has finished without a checkpoint of its last step, which --merge "
                "needs. Merge its adapter with PEFT's merge_and_unload(), or train again in another --out."
            )
        with self._evaluating() as evaluator:
            self.recipe.baseline(evaluator)
        if checkpoint:
            self._restore(checkpoint)
        for log in (self.outputs.metrics, self.outputs.evaluations):
            self.comm.run_on_rank0(partial(log.rewind, self.done))
        self.comm.run_on_rank0(partial(self.trackers.open, self.settings, self.done + 1 if earlier else 0))
        return True

    def train(self) -> int:
        """Run the remaining steps. Returns the number of the signal that stopped them, or 0."""
        settings = self.settings
        if settings.checkpointing == "on" and not self._start_checkpointing():
            notice("This model has no gradient checkpointing, so --checkpointing on does nothing.")
        if self.done == 0:
            self._evaluate()
        with (
            closing(Prefetcher(self.recipe, self.batches, self.total - self.done, self.step.prepare)) as prefetcher,
            self.console.progress(self.done, self.total),
            Interruption() as interruption,
        ):
            while self.done < self.total:
                line = self._step(prefetcher)
                self.comm.run_on_rank0(partial(self.outputs.metrics.append, line))
                self.console.step(line)
                self.trackers.log("train", line)
                if self.skips >= _MOST_SKIPS:
                    raise _DeadEnd(f"{self.skips} steps in a row were not finite. Mend those rows, or lower --lr.")
                last = self.done == self.total
                best = (last or _due(self.done, settings.eval_every)) and self._evaluate()
                signal = 0 if last else max(self.comm.all_gather_or_raise(interruption.number))
                if signal or best or _due(self.done, settings.save_every) or (last and settings.save_every):
                    self._save()
                if signal:
                    return signal
        return 0

    def finish(self) -> None:
        self._evaluate()
        for name, save in self.exports.items():
            self._export(name, save)
        with self._evaluating() as evaluator:
            sections = list(self.recipe.sections(evaluator))
        profiles = self.comm.all_gather_or_raise(self.timings.profile(self.comm.rank))
        self.comm.run_on_rank0(
            lambda: report.write(self.settings, self.outputs, profiles, self.console.notices, sections)
        )

    def _check_new_length(self, before: int, checkpoint: Checkpoint | None) -> None:
        change = f"it has {before} steps, and --steps or --epochs now give {self.total}"
        if checkpoint is None or checkpoint.step > self.total:
            raise self.outputs.refusal(change)
        if self.settings.schedule != "constant" and checkpoint.step > self.settings.warmup + 1:
            raise self.outputs.refusal(f"{change}, which changes every rate of its {self.settings.schedule} schedule")

    def _restore(self, checkpoint: Checkpoint) -> None:
        progress = checkpoint.manifest["progress"]
        self.checkpoints.load(checkpoint, self.strategy)
        self.done, self.position, self.skips = checkpoint.step, progress["batches"], progress["skips"]
        self.batches.load_state_dict(self.position)
        self.console.say(f"Resuming after step {self.done}.")
        if upgrades := checkpoint.upgrades():
            notice(f"Later steps may differ from those of a run without a break, after {checkpoint.folder}.{upgrades}")

    def _check_rows(self, checkpoint: Checkpoint) -> None:
        """The same files can give other rows, when an image has gone or a library reads them differently."""
        if (before := checkpoint.manifest["progress"]["rows"]) != (now := len(self.recipe.dataset)):
            raise InputError(
                f"{checkpoint.folder} was trained on {before:,} usable rows of --data, and there are now {now:,}, so "
                f"its place in the data is lost.{checkpoint.upgrades()} Restore what changed, or choose another --out."
            )

    def _step(self, prefetcher: Prefetcher) -> dict[str, Any]:
        began, number = time.perf_counter(), self.done + 1
        self.timer.start(self.strategy.device)
        with self.comm.propagate_errors():
            with self.timer("data"):
                item = prefetcher.take()
            rows, tokens = map(
                sum, zip(*self.comm.all_gather_or_raise((len(item.examples), item.share.tokens)), strict=True)
            )
        result, norm = self._gradient(item.share.batch, f"{self.settings.seed} {number} {self.comm.rank}")
        counted, lr = any(result.counts.values()), learning_rate(self.settings, number, self.total)
        if good := math.isfinite(norm + result.loss):
            with self.timer("optimizer"), capacity.explained(self.settings, "the optimizer's state", _DeadEnd):
                self.strategy.update(lr, norm, self.settings.max_grad_norm)
        self.timings.add(*self.timer.take(), rows=len(item.examples))
        faulty = counted and not good
        if faulty:
            notice(f"Step {number} is skipped: its loss or gradient is not finite, because of {self._culprits(item)}.")
        self.done, self.position, self.skips = number, item.after, self.skips + 1 if faulty else 0
        line = {"step": number, "loss": result.loss if counted else math.nan, "grad_norm": norm, "lr": lr}
        line |= {"rows": rows, "tokens": tokens, "seconds": time.perf_counter() - began}
        return line | ({"terms": result.terms} if len(result.terms) > 1 and good else {} if good else {"skipped": True})

    def _gradient(self, batch: Any, seed: str) -> tuple[Result, float]:
        """The result and the gradient's norm. Unless both are finite, the gradient is discarded.

        Where fp16 overflows depends on the layout, so the batch is run again at a lower loss scale, and not skipped.
        """
        scales = []
        while True:
            # Dropout then needs no saved state, and differs between processes.
            torch.manual_seed(random.Random(seed).getrandbits(63))
            result = self._backward(batch)
            counted = any(result.counts.values())
            with self.timer("optimizer"):
                norm = self.strategy.gradient_norm() if counted else math.nan
            if math.isfinite(norm + result.loss):
                return result, norm
            scales.append(self.strategy.loss_scale)
            self.strategy.discard(measured=counted)
            if not (counted and math.isfinite(result.loss) and _LEAST_SCALE <= self.strategy.loss_scale < scales[-1]):
                self.strategy.loss_scale = scales[0]  # The scale was not to blame.
                return result, norm

    def _backward(self, batch: Any) -> Result:
        if self.may_checkpoint:
            is_memory_bound = self.step.is_memory_bound(_USEFUL_TOKENS)
            if any(self.comm.all_gather_or_raise(is_memory_bound)) and self._start_checkpointing():
                notice("Gradient checkpointing is on, because a useful pass does not fit in memory without it.")
        try:
            with self.strategy.autocast():
                return self.step.backward(batch)
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            if self.step.lockstep:
                raise RunError(str(error)) from None
            if not (self.may_checkpoint and self._start_checkpointing()):
                fixes = "a smaller --max-length, --lora-rank, --bits 4, --checkpointing on or --engine fsdp"
                raise _DeadEnd(f"Out of memory, even with one row in a pass. Try {fixes}.") from None
        notice("Gradient checkpointing is on, because one row does not fit in memory without it.")
        return self._backward(batch)

    def _start_checkpointing(self) -> bool:
        self.may_checkpoint = False
        return loading.set_checkpointing(self.strategy.module)

    def _culprits(self, item: Item) -> str:
        def fails(rows: Sequence[int]) -> bool:
            wanted = set(rows)
            share = self.recipe.share([example for example in item.examples if example["row"] in wanted], item.epoch)
            result, norm = self._gradient(share.batch, "")
            if finite := math.isfinite(result.loss + norm):
                self.strategy.discard(measured=True)
            return any(result.counts.values()) and not finite

        everyone = self.comm.all_gather_or_raise([example["row"] for example in item.examples])
        found = bisect_nonfinite_rows(sorted(row for rows in everyone for row in rows), fails)
        places = "; ".join(self.recipe.table.where(row) for row in found[:3])
        return places if len(found) < 3 else f"rows such as {places}"

    @contextmanager
    def _evaluating(self) -> Iterator[Evaluator]:
        self.strategy.module.eval()
        with self.strategy.autocast():
            yield Evaluator(self.step, self.comm)
        self.strategy.module.train()

    def _evaluate(self) -> bool:
        """Evaluate, unless this step has been. True if its model is the best so far, and was kept as such."""
        log = self.outputs.evaluations
        if not self.evaluates or self.comm.run_on_rank0(lambda: self.done in [x["step"] for x in log.read()]):
            return False
        with self._evaluating() as evaluator:
            metrics = self.recipe.evaluate(evaluator)
        self.console.evaluation(self.done, metrics)
        line = {"step": self.done, **metrics}
        self.comm.run_on_rank0(lambda: log.append(line))
        self.trackers.log("eval", line)
        if best := self._best_step() == self.done:
            self._export("best", self.recipe.save)
        return best

    def _best_step(self) -> int | None:
        """The step, after the start, with the best evaluation; the earliest of equals."""
        lines = self.comm.run_on_rank0(self.outputs.evaluations.read) if self.recipe.best else []
        scores = {line["step"]: line.get(self.recipe.best or "") for line in lines if line["step"]}
        return max((step for step in scores if scores[step] is not None), key=lambda s: scores[s] or 0, default=None)

    def _save(self) -> None:
        self.comm.run_on_rank0(
            lambda: files.sync(self.outputs.metrics.path)
        )  # A checkpoint must not be ahead of the log.
        self.trackers.flush()
        progress = {"batches": self.position, "skips": self.skips, "rows": len(self.recipe.dataset)}
        self.checkpoints.save(self.done, self.strategy, progress)
        self.checkpoints.prune(self.settings.keep_checkpoints, self.done, spare=[self._best_step() or 0])

    def _export(self, name: str, save: Callable[[Path], None]) -> None:
        def write() -> None:
            with files.writing(self.settings.out / name) as draft, swapped(self.stored_rates):
                draft.mkdir()
                save(draft)
                rows, evaluations = len(self.recipe.dataset), self.outputs.evaluations.read()
                readme = card.text(self.settings, usage, rows, self.done, evaluations)
                (draft / "README.md").write_text(readme, encoding="utf-8")

        usage = self.recipe.usage(name)
        with self.strategy.whole(frozen=usage.library != "peft"):  # An adapter is saved without its base.
            self.comm.run_on_rank0(write)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
