"""The Trainer drop-in under its FSDP2 and DeepSpeed settings, judged by what plain SGD does to the weights."""

import os

import pytest
import torch
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from distributed import engines
from integrations import heads, kit

from wholebatch.integrations.transformers import Trainer

RATE = 0.125
CASES = [
    (lambda: heads.build("llama", transformers.AutoModelForCausalLM, tie_word_embeddings=True), "words"),
    heads.HEADS["decoder classification"],
]


class Weights(transformers.TrainerCallback):
    def __init__(self, read):
        self.read, self.history = read, []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.history.append({name: self.read(parameter) for name, parameter in model.named_parameters()})

    on_train_begin = on_step_end


def assert_exact(kind, build, target, read, **changes):
    rows, twin, weights = heads.rows(target), build().float(), Weights(read)
    arguments = kit.arguments(learning_rate=RATE, save_strategy="epoch", **changes)

    if target == "class":  # A loss of its own is verified first, at other weights.
        kind = type("Own", (kind,), {"compute_loss": lambda self, model, inputs, **_: model(**inputs).loss})

    def make(callback):
        AcceleratorState._reset_state()  # It takes one DeepSpeed configuration in a process.
        # FSDP cannot load the state of an optimizer that has none.
        sgd = torch.optim.SGD, {"lr": RATE, "momentum": 1e-12}
        return kind(
            build().float(), arguments, heads.collate, rows, rows, callbacks=[callback], optimizer_cls_and_kwargs=sgd
        )

    trainer = make(weights)
    trainer.train()
    pairs = zip(weights.history, weights.history[1:], strict=False)
    states = [(old, {name: (old[name] - new[name]) / RATE for name in old}) for old, new in pairs]
    losses = kit.assert_exact(twin, states, kit.global_batches(rows, 12, epochs=2), heads.loss, 1e-3)
    assert [entry["loss"] for entry in trainer.state.log_history[:-1]] == pytest.approx(losses, rel=1e-4)
    final = kit.plain(twin, weights.history[-1], lambda model: heads.loss(model, rows))[0]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(final, rel=1e-4)

    again = Weights(read)
    make(again).train(resume_from_checkpoint=f"{arguments.output_dir}/checkpoint-2")
    torch.testing.assert_close(again.history[-1], weights.history[-1])
    return trainer


class OnHost:
    def _build_accelerator_args(self, **kwargs):
        self.plugin = kwargs["fsdp_plugin"]
        return super()._build_accelerator_args(**kwargs)

    def create_accelerator_and_postprocess(self):
        """Accelerate turns FSDP on only where there is an accelerator. The rest of its code for it runs anywhere."""
        super().create_accelerator_and_postprocess()
        PartialState().distributed_type = DistributedType.FSDP
        state = self.accelerator.state
        state.distributed_type, state.fsdp_plugin, self.is_fsdp_enabled = DistributedType.FSDP, self.plugin, True


def fsdp(folder):
    config = {"version": 2, "cpu_ram_efficient_loading": False, "state_dict_type": "FULL_STATE_DICT"}
    kind = type("Sharded", (OnHost, Trainer), {})
    for build, target in CASES:
        trainer = assert_exact(kind, build, target, kit.whole, fsdp=True, fsdp_config=dict(config), output_dir=folder)
        assert isinstance(trainer.model, torch.distributed.fsdp.FSDPModule)


def test_fsdp2(tmp_path):
    kit.run(2, fsdp, str(tmp_path))


def zero(stage, folder):
    from deepspeed.utils import safe_get_full_fp32_param

    del os.environ["ACCELERATE_USE_CPU"]
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    config = {
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    settings = {"use_cpu": False, "deepspeed": config, "accelerator_config": {"use_configured_state": True}}
    build, target = CASES[stage == 2]
    trainer = assert_exact(
        Trainer,
        build,
        target,
        lambda p: safe_get_full_fp32_param(p).clone(),
        output_dir=folder,
        **settings,
    )
    assert trainer.model_wrapped.zero_optimization_stage() == stage


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed(stage, tmp_path):
    engines.import_deepspeed()
    kit.run(2, zero, stage, str(tmp_path))
