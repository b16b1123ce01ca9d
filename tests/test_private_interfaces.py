"""What other packages do not promise, and whose change no other test would notice.

The source looks these up with a default, assigns to them, or depends on them only in a race or on other hardware.
"""

import functools
import importlib

import language_models
import pytest
import ranks
import torch
import torch.distributed as dist
import toys
from distributed import engines
from torch import nn


def test_ddp_skips_its_reduction_when_told_during_forward():
    def gradient():
        wrapper = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        wrapper.module.register_forward_hook(lambda *_: setattr(wrapper, "require_backward_grad_sync", False))
        wrapper(torch.tensor([float(dist.get_rank())])).backward()
        return wrapper.module.weight.grad.item()

    assert ranks.run(2, gradient) == [0, 1]


def test_the_node_with_the_lowest_number_runs_last():
    leaf, order = torch.ones((), requires_grad=True), []
    _, early, late = leaf.exp(), leaf.exp(), leaf.exp()
    late.grad_fn._set_sequence_nr(0)
    early.register_hook(lambda _: order.append("early"))
    late.register_hook(lambda _: order.append("late"))
    (early + late).backward()
    assert order == ["early", "late"]


@functools.cache
def fsdp2_attributes():
    """Those of a sharded module's state, its context, its group and its first parameter, after a pass."""

    def attributes():
        from wholebatch.distributed.fsdp_versions import groups_of

        (model := engines.under("fsdp", nn.Linear(2, 2)).model)(torch.ones(2)).sum().backward()
        [group] = groups_of(state := model._get_fsdp_state())
        return {name for owner in (state, state._state_ctx, group, group.fsdp_params[0]) for name in dir(owner)}

    return engines.forked(1, attributes)[0]


def test_fsdp2_has_the_state_that_a_step_assigns_to():
    names = {"_training_state", "_unsharded_param", "iter_forward_root", "post_backward_final_callback_queued"}
    names |= {"reduce_grads", "all_reduce_grads", "gradient_divide_factor", "force_sum_reduction_for_comms"}
    assert not names - fsdp2_attributes()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="This torch is older than the names.")
def test_a_new_fsdp2_is_not_taken_for_an_old_one():
    names = {"_fsdp_param_groups", "reduce_scatter_unused_params", "_cast_forward_inputs", "_reset_iter_state"}
    if hasattr(importlib.import_module("torch.distributed.fsdp").FSDPModule, "set_manual_backward_finalization"):
        names.add("manual_backward_finalization")
    assert not names - fsdp2_attributes()


@pytest.mark.parametrize(
    ("stage", "names"),
    [
        (2, {"_hp_optimizer_states_linked", "torch_autocast_gradscaler", "clip_grad", "_coalesce_grad_reduction"}),
        (3, {"ds_z3_leaf_module", "_coalesce_grad_reduction"}),
    ],
)
def test_zero_has_the_state_that_a_step_assigns_to_or_looks_for(stage, names):
    def attributes():
        model = toys.Tagger()
        deepspeed.utils.set_z3_leaf_modules(model, [nn.Sequential])
        return {*dir(engines.under(f"zero{stage}", model).model.optimizer), *dir(model.mix[0].weight)}

    deepspeed = engines.import_deepspeed()
    assert not names - engines.forked(1, attributes)[0]


def test_the_operator_that_deepspeed_is_kept_from_compiling_has_that_name():
    builder = engines.import_deepspeed().get_accelerator().create_op_builder("ShareMemCommBuilder")
    assert builder.NAME == "deepspeed_shm_comm"


def test_a_4_bit_layer_has_the_switch_that_keeps_it_from_repacking_its_weights():
    assert hasattr(importlib.import_module("bitsandbytes").nn.Linear4bit(8, 8), "support_avx512bf16_for_cpu")


def test_an_adapted_model_names_the_arguments_that_it_takes_for_itself():
    assert "adapter_names" in language_models.adapt(language_models.build("llama")).special_peft_forward_args


def test_lightnings_precision_plugin_shows_its_scaler():
    from lightning.pytorch.plugins import MixedPrecision

    assert MixedPrecision("16-mixed", "cpu", scaler := torch.amp.GradScaler("cpu")).scaler is scaler
