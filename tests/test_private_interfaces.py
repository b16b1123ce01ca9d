"""Names that other packages do not promise, and whose loss would not raise an error in wholebatch.

The source looks these up with a default, assigns to them, or depends on what they do. A private name that it simply
reads needs no entry, since the test of the feature then fails with that name.
"""

import functools
import importlib
import inspect
from pathlib import Path

import language_models
import pytest
import ranks
import torch
import torch.distributed as dist
import toys
import transformers
from distributed import engines
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import wholebatch

SOURCE = Path(wholebatch.__file__).parent
USES = []


def used_in(file, *names):
    """Registers `holds(name)`, which says whether the name still is what that file takes it for."""

    def register(holds):
        USES.extend(pytest.param(file, name, holds, id=f"{Path(file).stem}-{name}") for name in names)
        return holds

    return register


def source_of(module):
    return inspect.getsource(importlib.import_module(module))


# torch


@used_in("distributed/wrappers.py", "_orig_mod")
@used_in("diagnose/probe/weights.py", "_orig_mod")
def compiled_module(name):
    return getattr(torch.compile(layer := nn.Linear(1, 1), backend="eager"), name) is layer


@used_in("distributed/wrappers.py", "require_backward_grad_sync")
def ddp_skips_its_reduction_when_told_during_forward(name):
    def gradient():
        wrapper = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        wrapper.module.register_forward_hook(lambda *_: setattr(wrapper, name, False))
        wrapper(torch.tensor([float(dist.get_rank())])).backward()
        return wrapper.module.weight.grad.item()

    return ranks.run(2, gradient) == [0, 1]


@used_in("distributed/graph.py", "variable")
def leaf_of_a_node(name):
    leaf = torch.ones(1, requires_grad=True)
    return getattr(leaf.exp().grad_fn.next_functions[0][0], name) is leaf


@used_in("distributed/zero_internals.py", "_set_sequence_nr")
def lowest_number_runs_last(name):
    leaf, order = torch.ones((), requires_grad=True), []
    _, early, late = leaf.exp(), leaf.exp(), leaf.exp()
    getattr(late.grad_fn, name)(0)
    early.register_hook(lambda _: order.append("early"))
    late.register_hook(lambda _: order.append("late"))
    (early + late).backward()
    return order == ["early", "late"]


@used_in("fast/patch.py", "checkpoint_fn")
@used_in("diagnose/probe/weights.py", "_checkpoint_wrapped_module")
def checkpoint_wrapper_attribute(name):
    wrapper = checkpoint_wrapper(nn.Linear(1, 1))
    return name in vars(wrapper) or name in dict(wrapper.named_children())


@used_in("fast/cpu/products.py", "_linear_pointwise")
def linear_layer_of_onednn(name):
    return not torch.backends.mkldnn.is_available() or hasattr(torch.ops.mkldnn, name)


@used_in("fast/flash.py", "_flash_attention_forward")
def attention_kernel(name):
    arguments = {argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments}
    return arguments >= {"cum_seq_q", "cum_seq_k", "window_size_left", "window_size_right"}


@used_in("fast/fusion.py", "hint_override")
def size_that_a_kernel_is_tuned_for(name):
    return name in inspect.signature(torch._dynamo.mark_dynamic).parameters


@used_in("training/strategies/zero.py", "_growth_tracker")
def key_of_a_scaler(name):
    return name in torch.amp.GradScaler("cpu").state_dict()


@used_in("diagnose/probe/capture.py", "grad_scale")
def scale_given_to_a_fused_optimizer(name):
    return f"optimizer.{name} =" in source_of("torch.amp.grad_scaler")


@used_in("diagnose/probe/collectives.py", "_broadcast_coalesced")
def ddp_broadcasts_through(name):
    return f"dist.{name}(" in source_of("torch.nn.parallel.distributed")


@used_in("diagnose/probe/collectives.py", "allreduce_", "allgather_", "_allgather_base_", "broadcast_")
@used_in("diagnose/probe/collectives.py", "reduce_scatter_", "_reduce_scatter_base_", "alltoall_base_")
def collective_operator(name):
    return hasattr(torch.ops.c10d, name)


@used_in("diagnose/probe/recorder.py", "_BaseDataLoaderIter")
def iterator_of_a_loader(name):
    base = getattr(torch.utils.data.dataloader, name)
    return type(iter(torch.utils.data.DataLoader([0]))).__next__ is base.__next__


@used_in("diagnose/probe/weights.py", "_is_flat_param", "_fsdp_flattened", "_fsdp_wrapped_module")
def mark_of_fsdp1(name):
    return any(f'"{name}"' in source_of(f"torch.distributed.fsdp.{file}") for file in ("_common_utils", "_flat_param"))


@functools.cache
def fsdp2_attributes():
    """Those of a sharded module's state, its context, its group and its first parameter, after a pass."""

    def attributes():
        from wholebatch.distributed.fsdp_versions import groups_of

        (model := engines.under("fsdp", nn.Linear(2, 2)).model)(torch.ones(2)).sum().backward()
        [group] = groups_of(state := model._get_fsdp_state())
        return {name for owner in (state, state._state_ctx, group, group.fsdp_params[0]) for name in dir(owner)}

    return engines.forked(1, attributes)[0]


@used_in("distributed/fsdp.py", "_training_state")
@used_in("distributed/fsdp_versions.py", "_unsharded_param", "iter_forward_root", "post_backward_final_callback_queued")
def in_fsdp2(name):
    return name in fsdp2_attributes()


@used_in("distributed/fsdp_versions.py", "_fsdp_param_groups", "reduce_scatter_unused_params")
@used_in("distributed/fsdp_versions.py", "_cast_forward_inputs", "_reset_iter_state")
def in_newer_fsdp2(name):
    """Without it, a new torch would be taken for an old one."""
    if torch.__version__ < "2.13":
        pytest.skip("This torch is older than the name.")
    return name in fsdp2_attributes()


@used_in("distributed/fsdp_versions.py", "manual_backward_finalization")
def in_fsdp2_with_manual_finalisation(name):
    if not hasattr(importlib.import_module("torch.distributed.fsdp").FSDPModule, "set_manual_backward_finalization"):
        pytest.skip("This torch is older than the name.")
    return name in fsdp2_attributes()


# transformers


@used_in("fast/patch.py", "_gradient_checkpointing_func")
def checkpoint_function_of_a_layer(name):
    (model := language_models.build("llama")).gradient_checkpointing_enable()
    return name in vars(model.model.layers[0])


@used_in("fast/attention.py", "_attn_implementation", "_attn_implementation_internal")
def choice_of_attention(_):
    vars(config := transformers.LlamaConfig())["_attn_implementation_internal"] = "ours"
    return config._attn_implementation == "ours"


@used_in("fast/attention.py", "eager_attention_forward")
@used_in("fast/cpu/dropout.py", "ALL_ATTENTION_FUNCTIONS")
def attention_of_a_model(name):
    modules = ["models.llama.modeling_llama", *(["modeling_utils"] if name.isupper() else [])]
    return all(hasattr(importlib.import_module(f"transformers.{module}"), name) for module in modules)


@used_in("models/lora.py", "_weight_conversions")
def conversions_that_saving_undoes(name):
    return f'"{name}"' in source_of("transformers.core_model_loading")


@used_in("models/pretrained.py", "source_cls")
def class_before_quantising(name):
    return f".{name} =" in source_of("transformers.integrations.bitsandbytes")


@used_in("integrations/transformers/_heads.py", "_loss_function")
def assigned_loss_function(name):
    model = language_models.build("llama")
    unassigned, model.loss_function = name not in vars(model), print
    return unassigned and vars(model)[name] is print


@used_in("integrations/transformers/_own_loss.py", "current_gradient_accumulation_steps")
def divisor_of_a_loss(name):
    return f"self.{name}" in source_of("transformers.trainer")


@used_in("integrations/transformers/_feeding.py", "skip_first_batches")
def resuming_skips_batches(name):
    call = "self.get_resumed_dataloader" if hasattr(transformers.Trainer, "get_resumed_dataloader") else name
    return f"= {call}(train_dataloader" in source_of("transformers.trainer")


# Accelerate, TRL, Lightning and sentence-transformers


@used_in("integrations/_loaders.py", "DataLoaderShard", "DataLoaderDispatcher")
@used_in("integrations/_loaders.py", "BatchSamplerShard", "IterableDatasetShard")
def class_of_a_prepared_loader(name):
    return f"= {name}(" in source_of("accelerate.data_loader")


@used_in("integrations/accelerate.py", "split_batches")
def scheduler_steps_once(name):
    return f"if self.{name}:" in source_of("accelerate.scheduler")


@used_in("integrations/transformers/_heads.py", "trl.trainer.sft_trainer")
def module_of_the_supervised_trainer(name):
    return importlib.import_module("trl").SFTTrainer.compute_loss.__module__ == name


@used_in("integrations/transformers/_trainer.py", "maybe_activation_offload_context")
def offloading_of_activations(name):
    return f"with self.{name}:" in source_of("trl.trainer.sft_trainer")


@used_in("integrations/lightning.py", "scaler")
def scaler_of_a_precision_plugin(name):
    from lightning.pytorch.plugins import MixedPrecision

    return getattr(MixedPrecision("16-mixed", "cpu", scaler := torch.amp.GradScaler("cpu")), name) is scaler


@used_in("diagnose/probe/weights.py", "_forward_module")
def module_inside_fabric(name):
    return f"self.{name} =" in source_of("lightning.fabric.wrappers")


@used_in("integrations/sentence_transformers/_losses.py", "uses_gradient_cache")
def mark_of_a_cached_loss(name):
    return getattr(sentence_losses().CachedMultipleNegativesRankingLoss, name) is True


@used_in("integrations/sentence_transformers/_caching.py", "gather_across_devices")
def switch_of_a_gathering_loss(name):
    return vars(sentence_losses().MultipleNegativesRankingLoss(None, gather_across_devices=True))[name] is True


@used_in("integrations/sentence_transformers/_losses.py", "requires_media_counts")
def request_for_counts_of_images(name):
    """Newer versions always count, and their own cached losses then no longer ask."""
    asked = hasattr(sentence_losses().CachedMultipleNegativesRankingLoss, name)
    return asked == ("track_media_counts = True" in source_of("sentence_transformers.base.trainer"))


def sentence_losses():
    return importlib.import_module("sentence_transformers.sentence_transformer.losses")


# PEFT and bitsandbytes


@used_in("losses/causal_lm.py", "special_peft_forward_args")
@used_in("fast/verify.py", "peft_config")
def attribute_of_an_adapted_model(name):
    return bool(getattr(language_models.adapt(language_models.build("llama")), name))


@used_in("models/lora.py", "base_layer", "active_adapters")
def attribute_of_an_adapted_layer(name):
    return hasattr(language_models.adapt(language_models.build("llama")).model.model.layers[0].mlp.up_proj, name)


@used_in("models/lora.py", "parameter_name")
def attribute_of_an_adapted_parameter(name):
    model = language_models.adapt(language_models.build("llama"), [], target_parameters=["up_proj.weight"])
    return getattr(model.model.model.layers[0].mlp.up_proj, name) == "weight"


@used_in("distributed/engine.py", "support_avx512bf16_for_cpu", "compute_dtype")
@used_in("fast/quantised.py", "quant_state")
def attribute_of_a_4_bit_layer(name):
    layer = importlib.import_module("bitsandbytes").nn.Linear4bit(8, 8)
    return hasattr(layer.weight if name == "quant_state" else layer, name)


@used_in("fast/quantised.py", "SCB")
def name_in_an_8_bit_layer(name):
    return name in vars(importlib.import_module("bitsandbytes").nn.Linear8bitLt(8, 8).weight)


@used_in("training/strategies/base.py", "get_state_buffer", "state1", "state2", "qmap")
def state_of_an_8_bit_optimizer(name):
    parameter = nn.Parameter(torch.zeros(4096))
    optimizer = importlib.import_module("bitsandbytes").optim.AdamW8bit([parameter])
    optimizer.init_state(optimizer.param_groups[0], parameter, 0, 0)
    return any(key.startswith(name) for key in [*optimizer.state[parameter], *dir(optimizer)])


# DeepSpeed


@functools.cache
def zero_attributes(stage):
    """Those of the optimizer and the parameters, and the packages that the root's forward hooks come from."""

    def attributes():
        model = toys.Tagger()
        deepspeed.utils.set_z3_leaf_modules(model, [nn.Sequential])
        optimizer = engines.under(f"zero{stage}", model).model.optimizer
        hooks = {hook.__module__.partition(".")[0] for hook in model._forward_hooks.values()}
        return {*hooks, *dir(optimizer), *dir(model.mix[0].weight)}

    deepspeed = engines.import_deepspeed()
    return engines.forked(1, attributes)[0]


@used_in("distributed/zero_internals.py", "_hp_mapping", "_hp_optimizer_states_linked", "torch_autocast_gradscaler")
@used_in("training/strategies/zero.py", "clip_grad")
@used_in("diagnose/probe/capture.py", "cur_scale")
def in_zero_2(name):
    return name in zero_attributes(2)


@used_in("distributed/zero_internals.py", "ds_id", "ds_z3_leaf_module", "deepspeed")
@used_in("diagnose/probe/recorder.py", "ds_numel")
def in_zero_3(name):
    return name in zero_attributes(3)


@used_in("distributed/zero_internals.py", "deepspeed_shm_comm")
def operator_that_would_be_compiled(name):
    return name == engines.import_deepspeed().get_accelerator().create_op_builder("ShareMemCommBuilder").NAME


@pytest.mark.parametrize(("file", "name", "holds"), USES)
def test_private_name(file, name, holds):
    assert name in (SOURCE / file).read_text(), f"{file} no longer uses {name}. Move or remove its entry here."
    advice = f"{name} has changed in the package that owns it. Update src/wholebatch/{file}."
    try:
        held = holds(name)
    except Exception as error:
        raise AssertionError(advice) from error
    assert held, advice
