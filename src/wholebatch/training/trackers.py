"""Copies of the logs in TensorBoard and Weights & Biases. Only the first process has any."""

import math
import os
import uuid
from collections.abc import Mapping
from typing import Any, Protocol

from wholebatch._errors import InputError
from wholebatch.training import files
from wholebatch.training.settings import Settings


class _Tracker(Protocol):
    def log(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...

    def close(self, failed: bool) -> None: ...


class Trackers:
    """Those of `--log-to`, once they are open."""

    def __init__(self) -> None:
        self._open: list[_Tracker] = []

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        while self._open:
            self._open.pop().close(failed=error is not None)

    def open(self, settings: Settings, own: files.OwnFiles, start: int) -> None:
        """For a run whose next line is of step `start`. At 0 it is a new run."""
        if "tensorboard" in settings.log_to:
            self._open.append(_TensorBoard(settings, start))
        if "wandb" in settings.log_to:
            self._open.append(_WeightsAndBiases(settings, own, start))

    def log(self, group: str, line: Mapping[str, Any]) -> None:
        """Send the finite numbers in a line of `metrics.jsonl` or `eval.jsonl`."""
        flat = {**line, **{f"terms/{name}": value for name, value in line.get("terms", {}).items()}}
        numbers = {
            f"{group}/{name}": value
            for name, value in flat.items()
            if name != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        for tracker in self._open:
            tracker.log(line["step"], numbers)

    def flush(self) -> None:
        for tracker in self._open:
            tracker.flush()


class _TensorBoard:
    def __init__(self, settings: Settings, start: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard hides what earlier attempts wrote from the purged step on.
        with files.explained(folder := settings.out / "tensorboard"):
            self._writer = SummaryWriter(str(folder), purge_step=start, flush_secs=10)

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, settings: Settings, own: files.OwnFiles, start: int) -> None:
        import wandb

        stored = settings.out / "wandb" / "id"
        if not (start and stored.exists()):
            stored.parent.mkdir(exist_ok=True)
            with own.writing(stored) as draft:
                draft.write_text(os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT") or "wholebatch",
                name=os.environ.get("WANDB_NAME") or settings.out.resolve().name,
                id=stored.read_text(),
                resume="allow",
                dir=settings.out,
                config={"command": settings.command, **settings.decisive()},
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise InputError(
                f"--log-to wandb cannot start: {str(error).rstrip('.')}. Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self._first = self._run.step

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        if step >= self._first:  # Its history only grows, so a step that is run again keeps its first numbers.
            self._run.log(dict(numbers), step=step)

    def flush(self) -> None:
        """A process of its own does the writing, and outlives a killed run."""

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
