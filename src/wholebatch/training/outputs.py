"""The output folder: which run it holds, its lock and its logs. Only the first process uses it."""

import json
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

from wholebatch._errors import InputError, notice
from wholebatch.training import files
from wholebatch.training.fingerprint import RunFingerprint

FORMAT = 1
_RESULTS = ("model", "merged", "best", "metrics.jsonl", "eval.jsonl", "checkpoints", "report.html")
_TRACKERS = ("tensorboard", "wandb")
_LOCK_PATIENCE = 3  # Seconds, for the processes of a run that was just killed to go.


class Log:
    """A JSON Lines file with a `step` in each line."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[dict[str, Any]]:
        lines = []
        with suppress(FileNotFoundError):
            for line in self.path.read_bytes().splitlines():
                with suppress(ValueError):  # A crash can cut the last line short.
                    lines.append(json.loads(line))
        return lines

    def append(self, line: Mapping[str, Any]) -> None:
        with files.explained(self.path), self.path.open("a") as file:
            file.write(_json(line))

    def rewind(self, step: int) -> None:
        """Drop the lines after `step`, which are about to be written again."""
        if self.path.exists():
            with files.writing(self.path) as draft:
                draft.write_text("".join(_json(line) for line in self.read() if line["step"] <= step))


def _json(line: Mapping[str, Any]) -> str:
    """JSON has no NaN, so a value that is not finite is null."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in line.items()}
    return json.dumps(finite) + "\n"


class Outputs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metrics, self.evaluations = Log(folder / "metrics.jsonl"), Log(folder / "eval.jsonl")
        self._record = folder / "run.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The system frees it however the process ends."""
        new = not self.folder.exists()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / ".lock").open("a")
        except OSError as error:
            raise InputError(f"--out {self.folder} cannot be written: {error.strerror}.") from None
        with lock:
            deadline = time.monotonic() + _LOCK_PATIENCE
            while not _take(lock):
                if time.monotonic() > deadline:
                    raise InputError(f"Another run is using --out {self.folder}. Stop it, or choose another folder.")
                time.sleep(0.1)
            try:
                yield
            finally:
                if new and [path.name for path in self.folder.iterdir()] == [".lock"]:  # The run never began.
                    files.remove(self.folder)

    def earlier(self, identity: RunFingerprint) -> dict[str, Any] | None:
        """The record of the run that the folder holds, after making sure that it is this one."""
        results = [name for name in _RESULTS if (self.folder / name).exists()]
        if not results:
            return None
        try:
            record = json.loads(self._record.read_text())
            version, theirs = record["format"], record["identity"]
        except (OSError, ValueError, KeyError, TypeError):
            raise self.refusal(f"it has {results[0]} but no readable run.json") from None
        if version > FORMAT:
            raise self.refusal(f"its format {version} needs a newer wholebatch")
        if results == [self.evaluations.path.name]:  # It failed in its first step, perhaps because of a setting.
            self.evaluations.path.unlink()
            return None
        changes = identity.changes(theirs)
        if changes and record.get("failed") and not changes.keys() & {"command", "model"}:
            notice(
                f"The run starts again, because {'; '.join(changes.values())}. Its failure is in {self._set_aside()}"
            )
            return None
        if changes:
            raise self.refusal("; ".join(changes.values()))
        return record

    def refusal(self, reason: str) -> InputError:
        return InputError(f"--out {self.folder} holds a different run: {reason}. Choose another folder, or remove it.")

    def record(self, identity: RunFingerprint, steps: int, *, finished: bool = False, failed: bool = False) -> None:
        """A run that has `failed` cannot go on with its settings, so others may take its place."""
        content = {"format": FORMAT, "steps": steps, "finished": finished, "failed": failed}
        with files.writing(self._record) as draft:
            draft.write_text(json.dumps(content | {"identity": identity.stored}, indent=2) + "\n")

    def _set_aside(self) -> Path:
        places = (self.folder / f"failed-{number}" for number in count(1))
        place = next(place for place in places if not place.exists())
        with files.explained(place):
            place.mkdir()
            for name in (*_TRACKERS, *_RESULTS, self._record.name):
                with suppress(FileNotFoundError):
                    (self.folder / name).rename(place / name)
        return place


def _take(lock: IO[str]) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some cluster file systems have no locks.
        pass
    return True
