"""A step on a model that FSDP2 has sharded, wholly or in part."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.tensor import DTensor

from wholebatch.distributed import fsdp_versions as versions
from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.fsdp_ledger import Ledger
from wholebatch.distributed.replicas import GradReducer
from wholebatch.distributed.sharded import ShardedEngine
from wholebatch.swaps import swapped


class FullySharded(ShardedEngine):
    """Every pass reduces its gradient to shards, so no process ever holds a whole one."""

    def __init__(self, module: nn.Module, group: dist.ProcessGroup | None, scaler: torch.amp.GradScaler | None) -> None:
        self._states: dict[nn.Module, Any] = {
            unit: unit._get_fsdp_state() for unit in module.modules() if isinstance(unit, FSDPModule)
        }
        self._groups = [group for state in dict.fromkeys(self._states.values()) for group in versions.groups_of(state)]
        self._outermost = dict(_outermost(module))
        meshes = list(dict.fromkeys(group.mesh_info.mesh for group in self._groups))
        if group is None and meshes and meshes[0].ndim == 1 and meshes[0].size() < dist.get_world_size():
            group = meshes[0].get_group()
        comm = Communicator(group)
        if odd := [mesh.size() for mesh in meshes if mesh.size() != comm.size]:
            raise ValueError(
                f"FSDP2 sums gradients over {odd[0]} processes, but the step's group has {comm.size}. "
                "Pass `group`, with the processes of the data-parallel mesh."
            )
        super().__init__(module, comm, scaler, self._states, [g for mesh in meshes for g in mesh.get_all_groups()])
        self._shards: GradReducer | None = None
        self._ledger, self._trusted = Ledger([], audit=False), versions.is_tested()
        self._reshard()

    @property
    def devices(self) -> list[torch.device]:
        return [next(iter(self._states.values()))._device]  # Offloaded shards are elsewhere.

    @property
    def dtypes(self) -> set[torch.dtype]:
        policies = [policy for group in self._groups for policy in versions.policies_of(group)]
        chosen = {dtype for p in policies for dtype in (p.param_dtype, p.reduce_dtype, p.output_dtype) if dtype}
        return super().dtypes | chosen

    def replicated(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, DTensor)

    def call(self, callback: Callable[[Any, Any], Any], batch: Any) -> Any:
        try:
            return super().call(callback, batch)
        finally:
            if self._shards is None:  # Inside a step, the next pass can use what is still gathered.
                self._reset()

    def deferring_hooks(self, fire: bool) -> AbstractContextManager[None]:
        self._reshard()
        return super().deferring_hooks(fire)

    @contextmanager
    def step(self, shrink: Callable[[], bool], train: bool) -> Iterator[None]:
        self._reshard()
        sharded = [p for p in self.module.parameters() if p.requires_grad and not self.replicated(p)] if train else []
        self._ledger = Ledger(sharded, audit=not self._trusted, last=self._ledger)
        shards = self._shards = GradReducer(sharded, self.comm, Counter(), reduce=False)
        try:
            with ExitStack() as settings:
                settings.callback(self._reset)
                for group in self._groups:
                    settings.enter_context(swapped((group, *setting) for setting in _SUM_EVERY_PASS.items()))
                for root in self._outermost:
                    settings.enter_context(versions.finishing_itself(self._states[root]))
                with super().step(shrink, train):
                    yield
            shards.commit()
            self._trusted |= train and self._ledger.close(self.comm)
        except BaseException:
            shards.restore()
            for parameter in (parameter for group in self._groups for parameter in versions.unsharded(group)):
                parameter.grad = None
            raise
        finally:
            self._shards = None

    @contextmanager
    def trial(self) -> Iterator[dict[str, Tensor]]:
        self._reshard()
        with super().trial() as found:
            yield found

    @contextmanager
    def _as_forward(self) -> Iterator[None]:
        states = [self._states[root] for root, open_ in self._outermost.items() if open_]
        with ExitStack() as casts:
            for state in states:
                # On a GPU, torch 2.11 fails to move an empty list of arguments.
                state._pre_forward(state._modules[0], (None,), {})
                # As during recomputation, the root's own hooks then only cast, should the callback call the root.
                state._training_state = TrainingState.PRE_BACKWARD
                casts.enter_context(versions.casting(state))
            yield
        for state in reversed(states):
            state._training_state = TrainingState.FORWARD
            self._called.update(state._modules)
            anchor = state._post_forward(state._modules[0], (), self._anchor())
            self._anchors += [anchor] if anchor.requires_grad else []

    @contextmanager
    def _evening_out(self, reached: set[Tensor]) -> Iterator[list[Tensor]]:
        assert self._shards is not None
        with ExitStack() as settings:
            # Only for the modules of this pass: FSDP2 would also reduce zeros for every other tower.
            for state in dict.fromkeys(self._states.values()):
                for group in versions.groups_of(state):
                    used = not self._called.isdisjoint(state._modules)
                    settings.enter_context(versions.reducing_unused(group, used))
                    for whole, shard in versions.unsharded(group).items():
                        if self._ledger.awaits(shard):
                            settings.enter_context(whole.register_hook(partial(self._ledger.add, shard)))
            with self._shards.backward(last=False):
                yield []

    def _parameter_ids(self) -> set[int]:
        return super()._parameter_ids() | {id(p) for group in self._groups for p in versions.unsharded(group)}

    def _reshard(self) -> None:
        """A forward pass that no backward pass follows leaves gathered parameters in the place of the shards."""
        for group in self._groups:
            group.reshard()

    def _reset(self) -> None:
        """Reshard, and forget the passes that were not differentiated or did not end."""
        for root in self._outermost:
            if self._states[root]._is_root:
                versions.forget_passes(self._states[root])
        self._reshard()


# Gloo can sum but cannot scale as it sums.
_SUM_EVERY_PASS = {
    "reduce_grads": True,
    "all_reduce_grads": True,
    "gradient_divide_factor": 1.0,
    "force_sum_reduction_for_comms": True,
}


def _outermost(module: nn.Module, layer: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    """The sharded modules that are inside no other, and whether a callback may use each without calling it.

    That gathers its own parameters for the whole pass, which for all the layers of a list would be the whole model.
    """
    if isinstance(module, FSDPModule):
        yield module, not layer
    else:
        for child in module.children():
            yield from _outermost(child, layer or isinstance(module, nn.ModuleList | nn.Sequential))
