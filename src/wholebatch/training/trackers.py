"""Copies of the logs in TensorBoard and Weights & Biases. Only the first process has any."""

import math
import os
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from wholebatch.errors import InputError
from wholebatch.training import files
from wholebatch.training.settings import Settings


class Trackers(ExitStack):
    """Those of `--log-to`, from `open` to the end of the block."""

    _board: Any = None
    _wandb: Any = None

    def open(self, settings: Settings, own: files.OwnFiles, start: int) -> None:
        """For a run whose next line is of step `start`. At 0 it is a new run."""
        if "tensorboard" in settings.log_to:
            from torch.utils.tensorboard import SummaryWriter

            # TensorBoard hides what earlier attempts wrote from the purged step on.
            with files.explained(folder := settings.out / "tensorboard"):
                self._board = self.enter_context(SummaryWriter(str(folder), purge_step=start, flush_secs=10))
        if "wandb" in settings.log_to:
            self._wandb = _start_wandb(settings, own, resumes=start > 0)
            self.push(lambda error, *_: self._wandb.finish(exit_code=int(error is not None)))
            self._first_new_step = self._wandb.step

    def log(self, group: str, line: Mapping[str, Any]) -> None:
        """Send the finite numbers in a line of `metrics.jsonl` or `eval.jsonl`."""
        flat = {**line, **{f"terms/{name}": value for name, value in line.get("terms", {}).items()}}
        numbers = {
            f"{group}/{name}": value
            for name, value in flat.items()
            if name != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        if self._board:
            for name, value in numbers.items():
                self._board.add_scalar(name, value, line["step"])
        # Its history only grows, so a step that is run again keeps its first numbers.
        if self._wandb and line["step"] >= self._first_new_step:
            self._wandb.log(numbers, step=line["step"])

    def flush(self) -> None:
        """Weights & Biases writes from a process of its own, which outlives a killed run."""
        if self._board:
            self._board.flush()


def _start_wandb(settings: Settings, own: files.OwnFiles, resumes: bool) -> Any:
    import wandb

    stored, public = settings.out / "wandb" / "id", settings.public()
    if not (resumes and stored.exists()):
        stored.parent.mkdir(exist_ok=True)
        with own.writing(stored) as draft:
            draft.write_text(os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
    try:
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT") or "wholebatch",
            name=os.environ.get("WANDB_NAME") or settings.out.resolve().name,
            id=stored.read_text(),
            resume="allow",
            dir=settings.out,
            config={"command": settings.command, **{name: public[name] for name in settings.decisive()}},
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise InputError(
            f"--log-to wandb cannot start: {str(error).rstrip('.')}. Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
