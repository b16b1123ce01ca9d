"""Every use of what DeepSpeed, and torch on its behalf, do not make public."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_module, z3_leaf_module
from torch import Tensor, nn

from wholebatch.swaps import swapped

_USER = -1  # Stands for us among the ids of the modules that are using a parameter.


def skip_compiling() -> None:
    """On a CPU, DeepSpeed's first start would spend minutes compiling an all-reduce that only its inference uses."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def owns(tensor: Tensor) -> bool:
    """Whether a ZeRO optimizer has partitioned a parameter, or its state."""
    return _partitioned(tensor) or hasattr(tensor, "_hp_mapping")


def in_leaf(parameter: Tensor) -> bool:
    """Whether stage 3 gathers and reduces a parameter together with a whole module, used or not."""
    return hasattr(parameter, "ds_z3_leaf_module")


def hooked(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that every process must run alike."""
    yield module
    if not z3_leaf_module(module):
        yield from dict.fromkeys(inner for child in module.children() for inner in hooked(child))


def loss_scale(engine: Any) -> float:
    """What `engine.step()` will divide the gradient by."""
    scaler = engine.torch_autocast_z0_gradscaler or getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    if scaler is not None:
        return scaler.scale(torch.ones((), device=engine.device)).item()
    return float(engine._get_optimizer_loss_scale() or 1)


def backward(engine: Any, loss: Tensor) -> None:
    """`engine.backward` for a loss that did not come from `engine.forward`, and may reach no parameter."""
    engine.optimizer.clear_backward_seen_flag()
    loss.register_hook(lambda _: engine._backward_prologue())
    if engine.zero_optimization_stage() == 2:
        engine.optimizer.setup_buckets()  # Otherwise done when the first gradient arrives.
    engine.backward(loss, scale_wrt_gas=False)


@contextmanager
def unwatched(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Backward passes inside do not run DeepSpeed's hooks on these parameters."""
    with ExitStack() as stack:
        for parameter in parameters:
            stack.enter_context(_without_hooks(parameter._post_accumulate_grad_hooks or {}))
        yield


@contextmanager
def without_reduction(engine: Any) -> Iterator[None]:
    """Backward passes inside leave whole gradients in `.grad`, at stages 2 and 3."""
    optimizer = engine.optimizer
    optimizer.clear_backward_seen_flag()
    with swapped([(optimizer, "_coalesce_grad_reduction", True)]):
        yield
    if _stage_3(engine):
        optimizer.parameter_offload.release_backward_leftovers()


@contextmanager
def as_forward(engine: Any, anchor: Callable[[], Tensor], anchors: list[Tensor]) -> Iterator[None]:
    """Stage 3 takes the block for the root's `forward`, and no call of the root inside it.

    The root's own parameters are then whole, and so is any other that the block reads from its module. The backward
    pass gathers them again when it reaches the scalar that is appended to `anchors`.
    """
    root, coordinator = engine.module, _coordinator(engine)
    borrowed = len(root._external_params)
    with _without_hooks(root._forward_pre_hooks) as before, _without_hooks(root._forward_hooks) as after:
        for key, hook in before.items():
            hook(root, (), *([{}] if key in root._forward_pre_hooks_with_kwargs else []))
        yield
        if len(root._external_params) != borrowed and coordinator.is_complete_trace():
            coordinator._invalidate_trace()  # Its record of what the root needs is now too short.
        output = anchor()
        for key, hook in after.items():
            changed = hook(root, (), *([{}] if key in root._forward_hooks_with_kwargs else []), output)
            output = output if changed is None else changed
        if output.requires_grad:
            anchors.append(output)


@contextmanager
def gathered(engine: Any, parameters: Sequence[Any]) -> Iterator[None]:
    """Keeps parameters whole. `GatheredParameters` would let the modules that use them partition them again."""
    partitioned = [parameter for parameter in parameters if _partitioned(parameter)]
    for parameter in partitioned:
        parameter.ds_active_sub_modules.add(_USER)
        if parameter.ds_status.name == "INFLIGHT":
            _coordinator(engine)._clean_inflight_param_registry()
        if parameter.ds_status.name == "NOT_AVAILABLE":
            parameter.all_gather()
    try:
        yield
    finally:
        for parameter in partitioned:
            parameter.ds_active_sub_modules.discard(_USER)
    for parameter in partitioned:
        if parameter.ds_status.name == "AVAILABLE" and not (parameter.ds_persist or parameter.ds_active_sub_modules):
            parameter.partition()


def partition(parameters: Iterable[nn.Parameter], config: dict[str, Any]) -> None:
    """Partition each parameter for stage 3, before asking for the next."""
    first = None
    for parameter in parameters:
        if first is None:
            first, holder = parameter, nn.ParameterList([parameter])
            deepspeed.zero.Init(module=holder, config_dict_or_path=config)
        else:
            first.convert_to_zero_parameters([parameter])  # type: ignore[attr-defined]


def gather_in(parameters: Iterable[Any], dtype: torch.dtype) -> None:
    """Make stage 3 send these parameters as `dtype`, unless they stay gathered. Gradients still travel in fp32."""
    for parameter in parameters:
        if not parameter.ds_persist:
            parameter.comm_dtype = dtype


def gather_together(modules: Iterable[nn.Module]) -> None:
    """Make stage 3 gather all the parameters inside each module at once, for the length of that module's call.

    That is a leaf module, but made after `initialize`. One that is made before has its gradients reduced by a hook on
    the module, which runs too early when no input needs a gradient, as in the first layer of a frozen model.
    """
    for module in modules:
        set_z3_leaf_module(module, True)
        for inner in list(module.modules())[1:]:
            for hooks in (inner._forward_pre_hooks, inner._forward_hooks):
                for key in _of_deepspeed(hooks):
                    del hooks[key]


def gradient_norm(engine: Any) -> float:
    """The norm of the scaled gradient that `engine.step()` would apply, at stages 1 to 3."""
    optimizer = engine.optimizer
    norms = optimizer._get_norm_groups() if _stage_3(engine) else [optimizer.scaled_global_norm()]
    values = torch.stack(
        [torch.as_tensor(norm).to(engine.device, torch.float64).reshape(()) for norm in norms]
    ).tolist()
    return math.hypot(*(math.inf if value < 0 else value for value in values))  # -1 stands for an overflow.


def optimizer_state(engine: Any) -> tuple[float | None, list[str]]:
    """The optimizer's count of steps, and the names of what it keeps for each weight."""
    _link_state(engine)
    state: dict[str, Any] = next(iter(engine.optimizer.optimizer.state.values()), {})
    return float(state["step"]) if "step" in state else None, sorted(state.keys() - {"step"})


def start_optimizer(engine: Any, step: float, keys: Sequence[str]) -> None:
    """Give the optimizer a state of zeros, which it would otherwise make only in its first step."""
    zero = engine.optimizer
    for flat in zero.fp32_partitioned_groups_flat if _stage_3(engine) else zero.single_partition_of_fp32_groups:
        zero.optimizer.state[flat] = {key: torch.zeros_like(flat) for key in keys}
        zero.optimizer.state[flat]["step"] = torch.tensor(step, device=flat.device)
    _link_state(engine)


def skipping(engine: Any, parameters: Sequence[Any]) -> AbstractContextManager[Any]:
    """Inside, `engine.step()` leaves these parameters and their moments alone, as torch does without a gradient."""
    zero, parts = engine.optimizer, []
    for key in [None, *optimizer_state(engine)[1]] if parameters else ():
        if _stage_3(engine):
            parts += [zero._get_fp32_opt_state_partition(parameter, True, key)[0] for parameter in parameters]
        else:
            parts += [p._hp_mapping.get_hp_fragment(key) for p in parameters if p._hp_mapping is not None]
    before = [part.detach().to("cpu", copy=True, non_blocking=True) for part in parts]

    def put_back(*_: Any) -> None:
        for part, value in zip(parts, before, strict=True):
            part.data.copy_(value, non_blocking=True)

    return zero.optimizer.register_step_post_hook(put_back)


def _link_state(engine: Any) -> None:
    """Stages 1 and 2 find each parameter's part of the state once, at their first step, even if that made none."""
    if not _stage_3(engine):
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()


@torch.no_grad()
def assign(engine: Any, parameter: Any, whole: Tensor, key: str | None = None) -> None:
    """Set a parameter and its master copy, or else its optimizer state `key`. It must not be gathered."""
    if not _stage_3(engine):
        parameter.set_full_hp_param(whole, key)
        if key is None:
            parameter.copy_(whole)
        return
    size = parameter.ds_tensor.numel()
    mine = whole.flatten()[size * engine.global_rank :][:size]
    mine = torch.cat([mine, mine.new_zeros(size - len(mine))])
    engine.optimizer.set_local_hp_param(mine, parameter, key)
    if key is None:
        parameter.ds_tensor.copy_(mine)


def _partitioned(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def _coordinator(engine: Any) -> Any:
    """An engine for inference has that offload in its optimizer's place."""
    return getattr(engine.optimizer, "parameter_offload", engine.optimizer).get_param_coordinator()


def _stage_3(engine: Any) -> bool:
    return engine.zero_optimization_stage() == 3


def run_last(tensor: Any) -> Tensor:
    """Make a backward pass leave the node that made `tensor` until no other is ready."""
    tensor.grad_fn._set_sequence_nr(0)
    return tensor


def _of_deepspeed(hooks: dict[int, Any]) -> dict[int, Any]:
    return {key: hook for key, hook in hooks.items() if getattr(hook, "__module__", "").startswith("deepspeed")}


@contextmanager
def _without_hooks(hooks: dict[Any, Any]) -> Iterator[dict[int, Any]]:
    """Takes DeepSpeed's hooks out of one of torch's tables, and yields them."""
    order = list(hooks)
    theirs = _of_deepspeed(hooks)
    for key in theirs:
        del hooks[key]
    try:
        yield theirs
    finally:
        every = theirs | hooks
        hooks.clear()
        hooks.update({key: every[key] for key in order if key in every} | every)
