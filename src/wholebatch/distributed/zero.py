"""A step on a DeepSpeed engine. The step's gradient ends up where `engine.step()` looks for it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, reduce
from operator import and_, or_
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

from wholebatch import module_tree
from wholebatch.distributed import zero_internals as internals
from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.engine import Engine
from wholebatch.distributed.hooks import deferred_hooks, linear_hooks_only
from wholebatch.distributed.replicas import GradReducer
from wholebatch.distributed.sharded import ShardedEngine, zero_of
from wholebatch.swaps import swapped

# For each engine, how often it had been stepped when it last got a gradient. Several steps may share an engine.
_FED: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_SPOILT: WeakSet[Any] = WeakSet()  # Those that have a part of the gradient of a step that failed.
_USED: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()  # The ids of the parameters that passes have reached.


def take_unused(deepspeed: Any, comm: Communicator) -> list[nn.Parameter]:
    """The trained parameters that no process has used since the last call. DeepSpeed has zeros for them."""
    trained, used = [p for p in deepspeed.module.parameters() if p.requires_grad], _USED.pop(deepspeed, ())
    everyone = comm.all_gather_or_raise({index for index, p in enumerate(trained) if id(p) not in used})
    return [trained[index] for index in set.intersection(*everyone)]


def zero_engine(deepspeed: Any, group: dist.ProcessGroup | None, scaler: torch.amp.GradScaler | None) -> Engine:
    if scaler is not None and scaler.is_enabled():
        raise ValueError("DeepSpeed scales the loss itself. Pass no `scaler`, and enable fp16 in its config.")
    if deepspeed.pipeline_parallelism or deepspeed.has_moe_layers:
        raise ValueError("DeepSpeed's pipeline and expert parallelism are not supported. Use ZeRO alone.")
    if not deepspeed.managed_gradient_accumulation():
        raise ValueError("Remove managed_gradient_accumulation from the DeepSpeed config: the step sets the boundary.")
    comm = Communicator(group or deepspeed.data_parallel_group)
    if comm.size != deepspeed.dp_world_size:
        raise ValueError(f"DeepSpeed has {deepspeed.dp_world_size} data-parallel processes, and `group` {comm.size}.")
    kind = _Partitioned if deepspeed.zero_optimization_stage() >= 2 else _Whole
    return kind(deepspeed, comm)


class _Zero(Engine):
    """What all stages share."""

    _deepspeed: Any
    _fed = False

    @property
    def devices(self) -> list[torch.device]:
        return [self._deepspeed.device]

    @property
    def dtypes(self) -> set[torch.dtype]:
        with self._autocast():
            return super().dtypes

    def replicated(self, tensor: Tensor) -> bool:
        return not internals.owns(tensor)

    @contextmanager
    def deferring_hooks(self, fire: bool) -> Iterator[None]:
        others = [parameter for parameter in self.module.parameters() if not internals.owns(parameter)]
        with deferred_hooks(others, fire=fire), linear_hooks_only(self._owned()):
            yield

    def call(self, callback: Callable[[Any, Any], Any], batch: Any) -> Any:
        with self._autocast():
            return super().call(callback, batch)

    @contextmanager
    def step(self, shrink: Callable[[], bool], train: bool) -> Iterator[None]:
        engine, real = self._deepspeed, train and not self._trying
        if real and engine in _SPOILT:
            raise RuntimeError(
                "An earlier step failed after DeepSpeed had reduced a part of its gradient, which cannot be taken "
                "back. Initialise a new engine."
            )
        self._scale, self._fed = internals.loss_scale(engine) if real else 1.0, False
        try:
            with super().step(shrink, train):
                yield
            if self._fed:
                _FED[engine] = engine.global_steps
        except BaseException:
            if self._fed:
                _SPOILT.add(engine)
                _FED.pop(engine, None)
            raise
        finally:
            if real:
                # Without a gradient, `engine.step()` must neither decay the weights nor count a step.
                engine.set_gradient_accumulation_boundary(_FED.get(engine) == engine.global_steps)

    def backward(self, loss: Tensor | None, last: bool = False) -> None:
        used = _USED.setdefault(self._deepspeed, set())

        def arrived(key: int, grad: Tensor | None) -> None:
            if grad is not None:
                used.add(key)

        with ExitStack() as hooks:
            for parameter in (p for p in module_tree.parameters(self.module) if p.requires_grad and id(p) not in used):
                hooks.enter_context(parameter.register_hook(partial(arrived, id(parameter))))
            super().backward(loss, last)

    def _autocast(self) -> Any:
        if not self._deepspeed.torch_autocast_enabled():
            return nullcontext()
        return torch.autocast(self.devices[0].type, dtype=self._deepspeed.torch_autocast_dtype())

    def _owned(self) -> list[nn.Parameter]:
        return [p for p in self.module.parameters() if p.requires_grad and internals.owns(p)]

    def _feed(self, loss: Tensor, *, boundary: bool) -> None:
        """DeepSpeed's backward pass, which multiplies by the loss scale and averages over the processes."""
        self._fed = True
        self._deepspeed.set_gradient_accumulation_boundary(boundary)
        internals.backward(self._deepspeed, loss)


class _Whole(_Zero):
    """Stages 0 and 1 keep whole gradients. Passes run as on a plain model, and DeepSpeed gets only their sum."""

    def __init__(self, deepspeed: Any, comm: Communicator) -> None:
        self._deepspeed = deepspeed
        super().__init__(deepspeed.module, comm, None)
        self._local: GradReducer | None = None

    def replicated(self, tensor: Tensor) -> bool:
        return self._trying or super().replicated(tensor)

    @contextmanager
    def step(self, shrink: Callable[[], bool], train: bool) -> Iterator[None]:
        owned = self._owned() if train and not self._trying else []
        self._passed = False
        with ExitStack() as self._hidden:
            self._hidden.enter_context(internals.unwatched(self._owned()))
            # The caller's hooks run when DeepSpeed gets the sum.
            tables = filter(None, (parameter._backward_hooks for parameter in self._owned()))
            self._hidden.enter_context(swapped([(table, key, lambda _: None) for table in tables for key in table]))
            self._local = GradReducer(owned, self.comm, Counter(), reduce=False)
            self._hidden.callback(self._local.restore)
            with super().step(shrink, train):
                yield

    def _backward(self, loss: Tensor) -> None:
        assert self._local is not None
        with self._local.backward(last=False):
            super()._backward(loss)
        self._passed = True

    def _commit(self, gradients: GradReducer) -> None:
        assert self._local is not None
        gradients.commit()
        sums = self._local.take()
        self._hidden.close()
        self._fed = any(self.comm.all_gather_or_raise(self._passed)) and not self._trying
        if self._fed and sums:
            with self.comm.timer("communication"), torch.enable_grad():
                self._feed(_Given.apply(list(sums.values()), self.comm.size, *sums), boundary=True)


class _Given(torch.autograd.Function):
    """A scalar whose backward pass gives each parameter `factor` times its entry of `sums`, whatever it is given."""

    @staticmethod
    def forward(ctx: Any, sums: list[Tensor], factor: int, *parameters: Tensor) -> Tensor:
        ctx.grads = [total.mul_(factor).to(p.dtype) for total, p in zip(sums, parameters, strict=True)]
        return sums[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # Autograd copies a gradient that anything else refers to.
        return None, None, *grads


class _Partitioned(_Zero, ShardedEngine):
    """Stages 2 and 3 reduce each pass's gradient to partitions as it arises."""

    def __init__(self, deepspeed: Any, comm: Communicator) -> None:
        self._deepspeed, self._gathers = deepspeed, deepspeed.zero_optimization_stage() == 3
        # Stage 2 has no hooks on modules, but the order of its reductions follows them.
        units = internals.hooked(deepspeed.module)
        super().__init__(deepspeed.module, comm, None, units, [deepspeed.data_parallel_group])
        self._found: dict[Tensor, Tensor] = {}
        self._surplus = comm.size

    @contextmanager
    def trial(self) -> Iterator[dict[str, Tensor]]:
        with swapped([(self, "_found", {})]), super().trial() as found:
            yield found
            found |= {name: self._found[p] for name, p in self.module.named_parameters() if p in self._found}

    @contextmanager
    def _as_forward(self) -> Iterator[None]:
        with internals.as_forward(self._deepspeed, self._anchor, self._anchors) if self._gathers else nullcontext():
            yield

    @contextmanager
    def _evening_out(self, reached: set[Tensor]) -> Iterator[list[Tensor]]:
        """DeepSpeed reduces gradients in the order in which they arrive. Those that would not arrive everywhere
        get a zero on top, as the very last act of the backward pass."""
        owned = [p for p in self._owned() if not internals.in_leaf(p)]
        everyone = self.comm.all_gather_or_raise(sum(1 << index for index, p in enumerate(owned) if p in reached))
        uneven = reduce(or_, everyone) & ~reduce(and_, everyone)
        late = [p for index, p in enumerate(owned) if uneven >> index & 1]
        with internals.gathered(self._deepspeed, late):
            yield [internals.run_last(zero_of(self._zero, late))] if late else []

    def _backward(self, loss: Tensor) -> None:
        if not self._trying:
            self._feed(loss * self.comm.size, boundary=False)
            return
        with internals.without_reduction(self._deepspeed), ExitStack() as hooks:
            for parameter in self._owned():
                if not internals.in_leaf(parameter):
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._keep))
            super()._backward(loss)
        for parameter in self._owned():
            if parameter.grad is not None:
                self._keep(parameter)

    def _keep(self, parameter: Tensor) -> None:
        """In a trial, reduce a gradient to a shard of our own, since the engine's may hold an earlier one."""
        assert parameter.grad is not None
        grad, parameter.grad = parameter.grad.float().flatten(), None
        mesh = DeviceMesh.from_group(self._deepspeed.data_parallel_group, grad.device.type)
        shard = distribute_tensor(self.comm.sum_(grad) / self.comm.size, mesh, [Shard(0)], src_data_rank=None)
        self._found[parameter] = self._found[parameter] + shard if parameter in self._found else shard

    def _commit(self, gradients: GradReducer) -> None:
        super()._commit(gradients)
        if self._fed:
            # Which pass is the last to have a gradient is known only now.
            with torch.enable_grad():
                self._feed(self._anchor(), boundary=True)
