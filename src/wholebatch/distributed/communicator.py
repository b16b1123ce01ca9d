"""The processes of a data-parallel group, and how they agree on values and on failure."""

import os
import pickle
import sys
import sysconfig
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from wholebatch.distributed.placement import ALONE_FIX, placement
from wholebatch.errors import InputError, LaunchError, RunError
from wholebatch.timer import PhaseTimer

T = TypeVar("T")

PATIENCE = 60.0
"""Seconds after which a process says where it waits."""

_HEADER = 8
_SLOT = 1024  # Most messages fit in this many bytes, and then take one collective instead of two.

ALONE = cast(dist.ProcessGroup, object())
"""The `group` of a process that works by itself, whatever others there are."""


class Retry(Exception):
    """The step must be planned again, for smaller passes or for what a pass has shown. It reaches every process."""


class PeerError(RuntimeError):
    """Another process raised the error that the message quotes."""


class OutOfStepError(PeerError):
    """The processes have made different calls. All of them raise it."""


_PLAIN = (InputError, RunError)  # These speak to the user, and read the same on every process.


@dataclass(frozen=True)
class _Failure:
    when: float
    rank: int
    kind: type[Exception]
    message: str
    retry: bool


class _Envelope(NamedTuple):
    """Says which exchange a value is meant for."""

    sender: str
    """The function that makes the exchange."""
    call: str
    """The user's call that it is part of, with its number."""
    batch: str
    """That call's place in the data, where it is known."""
    value: Any


def out_of_memory(error: BaseException) -> bool:
    # The host's allocator raises a plain RuntimeError.
    words = ("can't allocate memory", "out of memory", "bad_alloc", "could not create a primitive")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


class Communicator:
    """A process group, or a lone process.

    No process can be left waiting for one that has failed, provided that every other collective comes straight after
    an `all_gather_or_raise`: inside `propagate_errors`, a process that raises sends its error as its part of the next
    exchange.
    """

    collectives_begun = 0
    """By this process, in all groups."""

    def __init__(self, group: dist.ProcessGroup | None = None, timer: PhaseTimer | None = None) -> None:
        self.group, self.timer = group, timer or PhaseTimer()
        self.rank, self.size = 0, 1
        self.model_device = torch.device("cpu")
        """The model's device, where it is known. A script need not have made it the current one."""
        self._told: BaseException | None = None
        self._backend = self._call = self._batch = ""
        self._calls: Counter[str] = Counter()
        if group is ALONE:
            return
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ValueError("This process is not a member of `group`.")
            self._backend = dist.get_backend_config(group)
        elif (place := placement()).size > 1:
            raise LaunchError(
                f"{place}, but there is no process group, so each would train alone. Call wholebatch.init() first. "
                f"{ALONE_FIX}"
            )

    def comm_device(self, device: torch.device) -> torch.device:
        """The device on which a tensor from `device` travels."""
        if self.size == 1 or f"{device.type}:" in self._backend:
            return device
        if f"{self.model_device.type}:" in self._backend:
            return self.model_device
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None or f"{accelerator.type}:" not in self._backend:
            return torch.device("cpu")
        return torch.device(accelerator.type, torch.accelerator.current_device_index())

    def all_gather_or_raise(self, value: T) -> list[T]:
        """Every process's value, in rank order. It raises if one has failed, or is at another exchange than this.

        The deadline is the process group's timeout.
        """
        if self.size == 1:
            return [value]
        frame = sys._getframe(1)
        while frame.f_code.co_filename == __file__ and frame.f_back:
            frame = frame.f_back
        mine = _Envelope(frame.f_code.co_qualname, self._call, self._batch, value)
        try:
            everyone = self._gather_objects(mine)
        except RuntimeError as error:
            error.add_note(f"Rank {self.rank} was waiting for the other processes {_describe(mine)}.")
            raise
        if failures := [item for item in everyone if isinstance(item, _Failure)]:
            self._told = _first(failures)
            raise self._told
        if len({item[:2] for item in everyone}) > 1 or len({item.batch for item in everyone} - {""}) > 1:
            raise OutOfStepError(_out_of_step(self._gather_objects(_describe(mine))))
        return [item.value for item in everyone]

    @contextmanager
    def calling(self, name: str, batch: str = "") -> Iterator[None]:
        """Surrounds a call that all processes must make together, such as `Step.backward`, and on the same `batch`."""
        self._calls[name] += 1
        outer = self._call, self._batch
        self._call, self._batch = f"call {self._calls[name]} of {name}", batch
        try:
            yield
        finally:
            self._call, self._batch = outer

    @contextmanager
    def propagate_errors(self, shrink: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Make an error on one process an error on all. The block must end with an exchange.

        A process that is out of memory calls `shrink`; if that succeeds wherever it was needed, all raise `Retry`.
        """
        try:
            yield
        except OutOfStepError:
            raise
        except Exception as error:
            if error is self._told:
                self._told = None
                raise
            kind: type[Exception] = type(error) if type(error) in _PLAIN else PeerError
            retry = isinstance(error, Retry)
            if out_of_memory(error):
                traceback.clear_frames(error.__traceback__)
                kind, retry = torch.OutOfMemoryError, shrink()
            message = str(error) if kind in _PLAIN else f"{type(error).__name__}: {error}"
            failures = [_Failure(time.time(), self.rank, kind, message, retry)]
            if self.size > 1:
                with suppress(RuntimeError):  # The error may be that a peer is gone.
                    failures = [item for item in self._gather_objects(failures[0]) if isinstance(item, _Failure)]
            if retry:
                raise _first(failures) from None
            raise

    def run_on_all(self, function: Callable[[], T]) -> list[T]:
        """Every process's `function()`, or an error on all of them."""
        with self.propagate_errors():
            return self.all_gather_or_raise(function())

    def run_on_rank0(self, function: Callable[[], T]) -> T:
        """The first process's `function()`, or its error, on all of them."""
        return self.run_on_all(function if self.rank == 0 else cast(Callable[[], T], lambda: None))[0]

    def start_sum(self, tensor: torch.Tensor) -> Any:
        """Begin to sum a tensor over the processes, in place, and return the work to wait for."""
        self._count(tensor)
        return dist.all_reduce(tensor, group=self.group, async_op=True)

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            with self.timer("communication"):
                carried = tensor.to(self.comm_device(tensor.device)).contiguous()
                self.start_sum(carried).wait()
                tensor.copy_(carried)
        return tensor

    def gather_(self, stack: torch.Tensor, waiting: Callable[[], None] | None = None) -> None:
        """Fill in the other processes' entries of `stack`, which has one each. If they are late, call `waiting`."""
        if stack.numel():
            # As bytes, because not every back end carries every type.
            entries = stack.view(self.size, -1).view(torch.uint8)
            self._count(entries[self.rank])
            work: Any = dist.all_gather(list(entries), entries[self.rank].clone(), group=self.group, async_op=True)
            if waiting and stack.is_cpu:  # On a GPU, a wait that times out ends the group.
                with suppress(RuntimeError):
                    work.wait(timedelta(seconds=PATIENCE))
                if not work.is_completed():
                    waiting()
            work.wait()

    def broadcast_(self, tensor: torch.Tensor) -> None:
        """Overwrite a tensor with the first process's."""
        carried = tensor.to(self.comm_device(tensor.device)).contiguous()
        dist.broadcast(carried.view(-1).view(torch.uint8), group=self.group, group_src=0)
        if self.rank:
            tensor.copy_(carried)

    def _tell_wait(self, value: Any) -> None:
        """The others may be slow, or in a collective of another library, which no exchange can reach."""
        what = _describe(value) if isinstance(value, _Envelope) else f"after an error: {getattr(value, 'message', '')}"
        print(f"Rank {self.rank} has waited {PATIENCE:g} s for the others {what}.", file=sys.stderr, flush=True)

    def _count(self, tensor: torch.Tensor) -> None:
        Communicator.collectives_begun += 1
        self.timer.counts.update(collectives=1, bytes=tensor.nbytes)

    def _gather_objects(self, value: Any) -> list[Any]:
        # torch's all_gather_object needs NumPy, and two collectives for the smallest message.
        message = pickle.dumps(value)
        message = len(message).to_bytes(_HEADER, "little") + message
        with self.timer("waiting"):
            messages = self._gather_bytes(message[:_SLOT], _SLOT, partial(self._tell_wait, value))
            longest = _HEADER + max(int.from_bytes(item[:_HEADER], "little") for item in messages)
            if longest > _SLOT:
                messages = self._gather_bytes(message, longest)
        return [value if rank == self.rank else pickle.loads(item[_HEADER:]) for rank, item in enumerate(messages)]

    def _gather_bytes(self, message: bytes, width: int, waiting: Callable[[], None] | None = None) -> list[bytearray]:
        memory = bytearray(self.size * width)
        memory[self.rank * width : self.rank * width + len(message)] = message
        host = torch.frombuffer(memory, dtype=torch.uint8)
        carried = host.to(self.comm_device(host.device))
        self.gather_(carried, waiting)
        host.copy_(carried)
        return [memory[start : start + width] for start in range(0, len(memory), width)]


def _first(failures: list[_Failure]) -> Exception:
    fatal = [failure for failure in failures if not failure.retry]
    if not fatal:
        return Retry()
    first = min(fatal, key=lambda failure: failure.when)
    return first.kind(first.message if first.kind in _PLAIN else f"Rank {first.rank} failed: {first.message}")


def _describe(envelope: _Envelope) -> str:
    """With the innermost line on the stack that is the user's own."""
    libraries = (
        os.path.dirname(os.path.dirname(__file__)),
        sysconfig.get_path("purelib"),
        sysconfig.get_path("stdlib"),
        "<",
    )
    lines = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(libraries)]
    line = f" ({os.path.basename(lines[-1].filename)}, line {lines[-1].lineno})" if lines else ""
    return f"in {envelope.call or envelope.sender}{envelope.batch and f' on {envelope.batch}'}{line}"


def _out_of_step(places: list[str]) -> str:
    ranks = {place: [rank for rank, theirs in enumerate(places) if theirs == place] for place in places}
    said = [f"rank {x[0]}{f' (and {len(x) - 1} more)' * (len(x) > 1)} is {place}" for place, x in ranks.items()]
    return (
        f"The processes are out of step: {'; '.join(said)}. Every process must make the same calls in the same order, "
        "and take the same batches, even where only one of them uses the result."
    )
