"""FSDP2's private state where it differs between versions of torch, behind functions that work alike on all."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.utils import _apply_to_tensors

from wholebatch.swaps import swapped

_FIRST_UNTESTED = "2.17.0.dev0"


def is_tested() -> bool:
    return torch.__version__ < _FIRST_UNTESTED


@contextmanager
def sharding_integers(unit: Any) -> Iterator[None]:
    """Surrounds `fully_shard(unit)`, which before torch 2.13 takes every parameter for a floating-point one."""
    if torch.__version__ >= "2.13":
        yield
        return
    # It makes each shard a parameter with the default `requires_grad`, and sets the right one afterwards.
    with swapped([(torch.nn.Parameter.__new__, "__defaults__", (None, False))]):
        yield

    def without_cast(parameter: Any, policy: MixedPrecisionPolicy) -> None:
        type(parameter).init_dtype_attrs(parameter, MixedPrecisionPolicy())

    for group in groups_of(unit._get_fsdp_state()):
        for parameter in group.fsdp_params:
            if not parameter.sharded_param.is_floating_point():
                parameter.init_dtype_attrs = partial(without_cast, parameter)


def groups_of(state: Any) -> list[Any]:
    """The groups of parameters that a sharded module gathers and reduces."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def policies_of(group: Any) -> list[Any]:
    """The mixed-precision policies of a group, which newer versions keep for each parameter."""
    return [group.mp_policy] if hasattr(group, "mp_policy") else [one.mp_policy for one in group.fsdp_params]


def finishing_itself(state: Any) -> AbstractContextManager[None]:
    """Inside, every backward pass ends its own reductions, even if the user has asked to do that by hand."""
    manual = hasattr(state._state_ctx, "manual_backward_finalization")
    return swapped([(state._state_ctx, "manual_backward_finalization", False)]) if manual else nullcontext()


def unsharded(group: Any) -> dict[torch.nn.Parameter, torch.nn.Parameter]:
    """The whole forms of a group's parameters, which exist from their first gathering on, each with its shard."""
    return {one.unsharded_param: one.sharded_param for one in group.fsdp_params if hasattr(one, "_unsharded_param")}


@contextmanager
def reducing_unused(group: Any, wanted: bool) -> Iterator[None]:
    """If `wanted`, the group reduces zeros for its trained parameters that a backward pass inside does not reach."""
    if hasattr(group, "reduce_scatter_unused_params"):
        with swapped([(group, "reduce_scatter_unused_params", wanted)]):
            yield
        return
    reduce = group.post_backward

    def fill_and_reduce(*args: Any) -> None:
        for parameter in unsharded(group) if wanted else []:
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        reduce(*args)

    group.post_backward = fill_and_reduce
    try:
        yield
    finally:
        del group.post_backward


@contextmanager
def casting(state: Any) -> Iterator[None]:
    """Inside, a module that is in the state `PRE_BACKWARD` still casts its inputs and outputs as its policy says."""
    policy = state._mp_policy
    with ExitStack() as hooks:
        for module in [] if hasattr(state, "_cast_forward_inputs") else state._modules:
            if policy.cast_forward_inputs and policy.param_dtype:
                hooks.enter_context(
                    module.register_forward_pre_hook(
                        lambda _, *inputs: _cast(inputs, policy.param_dtype), prepend=True, with_kwargs=True
                    )
                )
            if policy.output_dtype:
                hooks.enter_context(module.register_forward_hook(lambda *call: _cast(call[2], policy.output_dtype)))
        yield


def forget_passes(root: Any) -> None:
    """Leave a root and the modules under it as a finished backward pass does, however far their passes got."""
    if hasattr(root, "_reset_iter_state"):
        groups = [group for state in root._state_ctx.all_states for group in groups_of(state)]
        shards = [(one.sharded_param, one.sharded_param.grad) for group in groups for one in group.fsdp_params]
        root._reset_iter_state()  # In torch 2.16 it also clears the gradients of the passes that did finish.
        for shard, grad in shards:
            shard.grad = grad
        return
    for state in root._state_ctx.all_states:
        state._modules_to_run_forward.clear()
        state._training_state = TrainingState.IDLE
        for group in groups_of(state):
            group._training_state = TrainingState.IDLE
            group.finalize_backward()
    root._state_ctx.iter_forward_root, root._state_ctx.post_backward_final_callback_queued = None, False
    # Other streams may still be using these buffers. The next backward pass frees those of its reductions itself.
    if (gathering := root._comm_ctx.all_gather_state) and gathering.event is not None:
        for stream in (root._comm_ctx.all_gather_copy_in_stream, root._comm_ctx.all_gather_stream):
            stream.wait_event(gathering.event)
    root._comm_ctx.all_gather_state = None
    root._comm_ctx.post_forward_order.clear()


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return _apply_to_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)
