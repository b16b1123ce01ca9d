"""What FSDP2 and ZeRO 2 and 3 have in common: passes that communicate, and so must be alike on every process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from wholebatch.distributed.alarm import Alarm
from wholebatch.distributed.communicator import Communicator, OutOfStepError, Retry, out_of_memory
from wholebatch.distributed.engine import Engine
from wholebatch.distributed.graph import leaves_of, nodes_behind

_ADVICE = (
    "A process ran out of memory, and with sharded gradients a step cannot be begun again. Set a smaller "
    "micro_tokens, micro_rows or memory (on the command line, --micro-tokens or --memory), turn on gradient "
    "checkpointing, or use more processes."
)


class ShardedEngine(Engine):
    """The plan gives every process equally many passes. This class makes their backward passes equal too.

    They would differ wherever a loss depends on the data for what it uses: a term without targets is dropped, or a
    callback returns a constant. So a process sends zeros into each module output that only others' losses reach.
    """

    lockstep = True

    def __init__(
        self,
        module: nn.Module,
        comm: Communicator,
        scaler: torch.amp.GradScaler | None,
        units: Iterable[nn.Module],
        groups: Iterable[dist.ProcessGroup],
    ) -> None:
        """`units` are the modules whose backward pass communicates, over `groups`."""
        super().__init__(module, comm, scaler)
        self._units, self._alarm = list(units), Alarm(comm, groups)
        self._called: set[nn.Module] = set()
        self._taps: list[Any] = []
        self._anchors: list[Tensor] = []
        self._recording = self._passing = False

    def call(self, callback: Callable[[Any, Any], Any], batch: Any) -> Any:
        self._forget_pass()
        self._recording = self._passing = True
        self._zero = torch.zeros((), device=self.devices[0])
        try:
            with self._as_forward():
                return super().call(callback, batch)
        finally:
            self._recording = False
            torch.clear_autocast_cache()  # It would come to hold a copy of the whole model.

    @contextmanager
    def step(self, shrink: Callable[[], bool], train: bool) -> Iterator[None]:
        with ExitStack() as hooks:
            for unit in self._units if train else []:
                hooks.enter_context(unit.register_forward_hook(torch.compiler.disable(self._record)))
            hooks.callback(self._forget_pass)
            with super().step(shrink, train):
                yield

    def backward(self, loss: Tensor | None, last: bool = False) -> None:
        parts = [loss] if loss is not None and loss.requires_grad else []
        taps, self._taps, anchors, self._anchors = self._taps, [], self._anchors, []
        reached = nodes_behind(parts)
        mine = {index for index, tap in enumerate(taps) if tap.grad_fn.next_functions[0][0] in reached}
        everyone = self.comm.all_gather_or_raise((bool(parts), len(taps), mine))
        if not any(has_loss for has_loss, _, _ in everyone):
            return
        if len({count for _, count, _ in everyone}) > 1:
            raise RuntimeError(
                "The processes ran different modules in one pass. With a sharded model, each must call the same "
                "sharded modules in the same order, whatever its rows are."
            )
        if missing := [taps[index] for index in sorted(set().union(*(theirs for *_, theirs in everyone)) - mine)]:
            parts += missing
            reached = nodes_behind(parts)
        parts = [*parts, *anchors] or [self._anchor()]
        with self._evening_out(set(leaves_of(reached))) as extra:
            # Never as the last pass: overlapping its reduction would put collectives in a different order.
            super().backward(sum((part.to(parts[0].device) for part in [*parts[1:], *extra]), parts[0]))

    @contextmanager
    def _together(self, shrink: Callable[[], bool]) -> Iterator[None]:
        self._passing = False
        try:
            yield
        except (OutOfStepError, Retry):  # All processes raise these together.
            raise
        except Exception as error:
            if not self._passing:  # The others are on their way to an exchange.
                with self.comm.propagate_errors():
                    raise
            own = torch.OutOfMemoryError(f"{_ADVICE} ({error})") if out_of_memory(error) else error
            if (cause := self._alarm.spread(own)) is error:
                raise
            raise cause from error

    def _as_forward(self) -> AbstractContextManager[None]:
        """Surrounds a callback, so that the engine takes it for the model's forward pass."""
        raise NotImplementedError

    def _evening_out(self, reached: set[Tensor]) -> AbstractContextManager[list[Tensor]]:
        """Surrounds a backward pass that will reach these parameters here, and others elsewhere.

        Yields scalars to add to the loss.
        """
        raise NotImplementedError

    def _forget_pass(self) -> None:
        self._called, self._taps, self._anchors = set(), [], []

    def _anchor(self) -> Tensor:
        """A zero for the engine to hang its backward hooks on."""
        return torch.zeros((), device=self.devices[0], requires_grad=True).clone()

    def _record(self, unit: nn.Module, args: Any, output: Any) -> None:
        if self._recording:  # Not while a checkpointed layer is recomputed.
            self._called.add(unit)
            if torch.is_grad_enabled():
                outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn]
                self._taps += [zero_of(self._zero, [tensor]) for tensor in outputs]


def zero_of(zero: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Equals `zero + 0 * sum(tensor.sum() for tensor in tensors)`, but neither reads nor keeps the tensors."""
    return _Zero.apply([zero], *tensors)


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, zero: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        return zero[0].detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.kinds)
