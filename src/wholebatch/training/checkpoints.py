"""Checkpoints: safetensors files written through `torch.distributed.checkpoint`, and a JSON manifest.

Neither format can hold code. Tensors are named after the model's parameters, not after processes, so a checkpoint
loads on any layout. The first process does all the reading and writing, except on a disk that all processes share.
There each takes some of the checksums, and reads and writes its own shards of a sharded model.
"""

import json
import re
import uuid
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import metadata
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from wholebatch._errors import InputError, notice
from wholebatch.distributed import shards
from wholebatch.distributed.communicator import Communicator
from wholebatch.training import files
from wholebatch.training.strategies.base import Stored, Strategy

FORMAT = 1
_MANIFEST = "checkpoint.json"
_LIBRARIES = (
    "wholebatch",
    "torch",
    "transformers",
    "tokenizers",
    "datasets",
    "sentence-transformers",
    "peft",
    "bitsandbytes",
    "deepspeed",
    "pillow",
)
_FILE_BYTES = 128 << 20  # The writer holds two copies of a file in memory.


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return self.manifest["step"]

    def upgrades(self) -> str:
        """A sentence on the libraries whose versions have changed since it was written, or nothing."""
        then, now = self.manifest["versions"], _versions()
        changed = [
            f"{name} {then[name]} is now {now[name]}" for name in then if now.get(name, then[name]) != then[name]
        ]
        return f" Since it was written, {', '.join(changed)}." if changed else ""


class Checkpoints:
    """Every process makes the same calls."""

    def __init__(self, folder: Path, comm: Communicator) -> None:
        self._folder, self._comm = folder, comm

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        damaged = []
        for step in self._comm.run_on_rank0(self._steps):
            folder = self._folder / f"step-{step}"
            found = self._open(folder)
            if isinstance(found, str):
                damaged.append(f"{folder} is damaged ({found})")
                continue
            if damaged and self._comm.rank == 0:
                notice(f"The checkpoint {'; '.join(damaged)}. Falling back to step {step}.")
            return found
        if damaged:
            raise InputError(f"No checkpoint is whole: {'; '.join(damaged)}. Remove {self._folder} to start again.")
        return None

    def save(self, step: int, strategy: Strategy, progress: Mapping[str, Any]) -> None:
        comm, folder = self._comm, self._folder / f"step-{step}"
        draft = files.partial(folder)
        tensors, values = strategy.state()
        shapes = {name: [list(t.shape), str(t.dtype).removeprefix("torch.")] for name, t in tensors.items()}
        manifest = {"format": FORMAT, "step": step, "progress": progress, "values": values, "tensors": shapes}
        manifest["versions"] = _versions()
        parallel = self._parallel(tensors)
        if not parallel:
            tensors = {name: shards.gathered(tensor, comm) for name, tensor in tensors.items()}

        def write() -> None:
            if parallel or comm.rank == 0:
                size = _FILE_BYTES * (comm.size if parallel else 1)
                ends = accumulate(tensor.numel() * tensor.element_size() for tensor in tensors.values())
                numbers = {name: 1 + end // size for name, end in zip(tensors, ends, strict=True)}
                writer = dcp.HuggingFaceStorageWriter(str(draft), numbers, save_distributed=True)
                with files.explained(folder), _plain_errors():
                    dcp.save(tensors, storage_writer=writer, no_dist=not parallel)

        def finish(sums: dict[str, int]) -> None:
            manifest["files"] = sums
            text = json.dumps(manifest)
            with files.explained(folder):
                (draft / _MANIFEST).write_text(json.dumps({**manifest, "checksum": zlib.crc32(text.encode())}))
                files.publish(folder)

        try:
            comm.run_on_rank0(partial(files.remove, draft))
            comm.run_on_all(write)
            comm.run_on_rank0(partial(finish, self._checksums(draft)))
        finally:
            if comm.rank == 0:
                files.remove(draft)

    def load(self, checkpoint: Checkpoint, strategy: Strategy) -> None:
        described = checkpoint.manifest["tensors"]
        shapes = {name: (tuple(shape), getattr(torch, dtype)) for name, (shape, dtype) in described.items()}
        ours = {name: tuple(t.shape) for name, t in strategy.state()[0].items() if name.startswith("model/")}
        theirs = {name: shape for name, (shape, _) in shapes.items() if name.startswith("model/")}
        if odd := ours.items() ^ theirs.items():
            name = min(odd)[0].removeprefix("model/")
            fault = f"{checkpoint.folder} is of another model than --model is now: they differ in {name}."
            raise InputError(fault + checkpoint.upgrades())
        strategy.load_state(Stored(shapes, checkpoint.manifest["values"], partial(self._read, checkpoint.folder)))

    def prune(self, keep: int, step: int, spare: Collection[int] = ()) -> None:
        """Remove all but the `keep` newest up to `step`, those in `spare`, and whatever crashes left behind."""

        def remove() -> None:
            steps = [number for number in self._steps() if number <= step]
            for number in set(steps[keep:]) - set(spare):
                files.remove(self._folder / f"step-{number}")
            for leftover in list(self._folder.glob(".step-*")):
                files.remove(leftover)

        self._comm.run_on_rank0(remove)

    def _steps(self) -> list[int]:
        found = (re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("step-*"))
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def _open(self, folder: Path) -> Checkpoint | str:
        """The checkpoint, or what is wrong with it."""
        manifest = self._comm.run_on_rank0(partial(_manifest, folder))
        if isinstance(manifest, str):
            return manifest
        if odd := self._checksums(folder, unreadable=(OSError,)).items() ^ manifest["files"].items():
            return f"{min(odd)[0]} is missing or does not match its checksum"
        return Checkpoint(folder, manifest)

    def _checksums(self, folder: Path, unreadable: tuple[type[Exception], ...] = ()) -> dict[str, int]:
        """Of a folder's files of tensors, but for those whose reading raises one of `unreadable`."""
        comm = self._comm
        names = comm.run_on_rank0(lambda: sorted(file.name for file in folder.glob("*.safetensors")))
        readers = comm.size if comm.size > 1 and self._shared else 1

        def mine() -> dict[str, int]:
            found = {}
            for name in names[comm.rank :: readers] if comm.rank < readers else []:
                with suppress(*unreadable):
                    found[name] = _checksum(folder / name)
            return found

        return {name: value for theirs in comm.run_on_all(mine) for name, value in theirs.items()}

    def _read(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        def read(into: dict[str, Tensor]) -> None:
            with _plain_errors():
                dcp.load(into, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)

        if self._parallel(tensors):
            self._comm.run_on_all(partial(read, tensors))
        else:
            shards.fill_from_first(tensors, read, self._comm)

    def _parallel(self, tensors: Mapping[str, Tensor]) -> bool:
        return shards.any_sharded(tensors) and self._shared

    @cached_property
    def _shared(self) -> bool:
        """Whether every process sees the first one's folder."""

        def mark() -> Path:
            marker = self._folder.parent / f".{uuid.uuid4().hex}"
            with files.explained(marker):
                marker.touch()
            return marker

        marker = self._comm.run_on_rank0(mark)
        shared = all(self._comm.run_on_all((self._folder.parent / marker.name).exists))
        self._comm.run_on_rank0(marker.unlink)
        return shared


def _manifest(folder: Path) -> dict[str, Any] | str:
    """The manifest, or what is wrong with it."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        if manifest["format"] > FORMAT:
            raise InputError(f"{folder} has format {manifest['format']}, which needs a newer wholebatch.")
        if manifest.pop("checksum") != zlib.crc32(json.dumps(manifest).encode()):
            return f"{_MANIFEST} does not match its checksum"
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return str(error)
    return manifest


@cache
def _versions() -> dict[str, str]:
    found = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            value = zlib.crc32(block, value)
    return value


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps any failure in an error that is not an `Exception`, and warns when one process works alone."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            yield
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None
