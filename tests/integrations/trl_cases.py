"""TRL's supervised, DPO and reward trainers with each option that bears on the loss, as cases for `against_trl`."""

import os
import random
import tempfile
from functools import partial

import bitsandbytes  # noqa: F401  PEFT would import it in every rank.
import datasets
import language_models
import peft
import tiny
import torch
import transformers
import trl
from integrations import kit
from integrations.against_trl import ROWS

from wholebatch.distributed.communicator import Communicator
from wholebatch.integrations.transformers import WholeBatchMixin
from wholebatch.integrations.transformers._refusals import _PAIRWISE


def pairs(tie=False, **columns):
    """Prompts are long enough to be shared. With `tie`, one pair has equal answers."""
    generator = random.Random(0)

    def texts(least, most, end=""):
        sizes = (generator.randint(least, most) for _ in range(ROWS))
        return [" ".join(f"w{generator.randrange(40)}" for _ in range(size)) + end for size in sizes]

    data = {"prompt": texts(12, 24, " "), "chosen": texts(1, 9), "rejected": texts(1, 9)}
    data["rejected"][2] = data["chosen" if tie else "rejected"][2]
    return datasets.Dataset.from_dict(data | columns)


def model(name="llama", kind=transformers.AutoModelForCausalLM, **changes):
    routed = {"output_router_logits": False} if name == "mixtral" else {}
    return language_models.build(name, kind, num_hidden_layers=1, **routed | changes)


def trained(made):
    """As after some training, so that it differs from its reference."""
    torch.manual_seed(2)
    for parameter in made.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape) / 20
    return made


def _build(kind, config, made, data, settings, tokenizer=None, **options):
    words = tokenizer or tiny.tokenizer("$A")
    data = {"train_dataset": data, "eval_dataset": data if settings.pop("evaluates", True) else None}
    if (limit := settings.pop("micro_tokens", None)) and issubclass(kind, WholeBatchMixin):
        options["micro_tokens"] = limit
    return kind(made, args=kit.arguments(config, **settings), processing_class=words, **data, **options)


def _stored(data):
    """TRL's processes hand each other what they have precomputed in a file beside the data."""
    data.save_to_disk(mine := tempfile.mkdtemp(dir=os.getcwd()))
    return datasets.load_from_disk(Communicator().all_gather_or_raise(mine)[0])


def _lora():
    return peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")


def sft(trainers, name="llama", adapter=None, chat=False, options=None, **settings):
    data, words = pairs().rename_column("chosen", "completion").remove_columns("rejected"), tiny.tokenizer("$A")
    if chat:
        turns = {"user": "prompt", "assistant": "completion"}.items()
        data = datasets.Dataset.from_list(
            [{"messages": [{"role": r, "content": x[k]} for r, k in turns]} for x in data]
        )
        words.chat_template = (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}{{ m.content }} {{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
        )
    options = {"peft_config": adapter and adapter(), **(options or {})}
    return _build(trainers.SFTTrainer, trl.SFTConfig, model(name), data, settings, words, **options)


def dpo(trainers, name="llama", reference="model", tie=False, options=None, **settings):
    options = dict(options or {})
    if reference == "model":
        made, options["ref_model"] = trained(model(name)), model(name)
    elif reference == "off":
        made, options["peft_config"] = model(name), _lora()
    else:
        made = language_models.adapt(model(name)) if reference == "adapter" else model(name)
    data = _stored(pairs()) if settings.get("precompute_ref_log_probs") else pairs(tie)
    trainer = _build(trainers.DPOTrainer, trl.DPOConfig, made, data, settings, **options)
    if reference == "adapter":
        trained(trainer.model)
    return trainer


def reward(trainers, name="llama", margins=False, options=None, **settings):
    made = model(name, transformers.AutoModelForSequenceClassification, num_labels=1)
    data = pairs(**{"margin": [row / 10 for row in range(ROWS)]} if margins else {})
    return _build(trainers.RewardTrainer, trl.RewardConfig, made, data, settings, **options or {})


def _mixed(*kinds):
    return {"loss_type": list(kinds), "loss_weights": [1 / (2 + at) for at in range(len(kinds))]}


def _predicting():
    return {"options": {"compute_metrics": lambda found: {"classes": found.predictions.shape[-1]}}}


_GENTLE = {"beta": 0.5, "label_smoothing": 0.1}
_DIVERGENT = _mixed("sigmoid", "hinge", "robust", "sft")
_PROMPT = partial(peft.PromptTuningConfig, task_type="CAUSAL_LM", num_virtual_tokens=3)

FEW = {
    "SFT, dft without padding": partial(sft, loss_type="dft", padding_free=True, max_length=None),
    "DPO, sigmoid and sft, adapter off": partial(dpo, reference="off", **_mixed("sigmoid", "sft"), micro_tokens=40),
    "reward, margins and centring": partial(reward, margins=True, center_rewards_coefficient=0.1, micro_tokens=70),
}
MORE = {
    "SFT, balance loss": partial(sft, name="mixtral", router_aux_loss_coef=0.25),
    "DPO, all pairwise types": partial(
        dpo, **_mixed(*sorted(_PAIRWISE)), **_GENTLE, ld_alpha=0.5, use_weighting=True, precompute_ref_log_probs=True
    ),
    "DPO, aot with a synchronised reference": partial(
        dpo, **_mixed("aot", "aot_unpaired"), sync_ref_model=True, ref_model_sync_steps=1, evaluates=False
    ),
    "DPO, ref adapter and balance loss": partial(dpo, name="mixtral", reference="adapter", micro_tokens=40),
}
REST = {
    "SFT": sft,
    "SFT, LoRA": partial(sft, adapter=_lora),
    "SFT, wrapped packing": partial(sft, packing=True, packing_strategy="wrapped", max_length=22),
    "SFT, assistant only": partial(sft, chat=True, assistant_only_loss=True),
    "SFT, dft and balance loss": partial(sft, name="mixtral", loss_type="dft"),
    "SFT, predictions": partial(sft, **_predicting()),
    "DPO": dpo,
    "DPO, aot in small passes": partial(dpo, loss_type="aot", micro_tokens=16, evaluates=False),
    "DPO, sft alone": partial(dpo, loss_type="sft"),
    "DPO, sft with weighting": partial(dpo, **_mixed("sigmoid", "sft"), use_weighting=True, evaluates=False),
    "DPO, ends kept": partial(dpo, max_length=6, truncation_mode="keep_end", loss_type="ipo", beta=2.0),
    "DPO, ref adapter": partial(dpo, reference="adapter"),
    "DPO, precomputed with the adapter off": partial(dpo, reference="off", precompute_ref_log_probs=True),
    "DPO, predictions": partial(dpo, **_predicting()),
    "reward": reward,
    "reward, BERT": partial(reward, name="bert"),
    "reward, predictions": partial(reward, **_predicting()),
} | {
    f"DPO, {kind}": partial(dpo, f_divergence_type=kind, **_DIVERGENT, beta=0.01, label_smoothing=0.1)
    for kind in ("forward_kl", "js_divergence", "alpha_divergence")
}
# Their metrics depend on the cut in TRL, or on rounding, or are those of the mixin.
LOSS_ONLY = {
    "DPO, precomputed by the model itself": partial(dpo, reference="itself", precompute_ref_log_probs=True),
    "SFT, packing": partial(sft, packing=True, max_length=48, pad_to_multiple_of=8, max_steps=3),
    "DPO, equal answers": partial(dpo, tie=True),
    "SFT, label smoothing": partial(sft, label_smoothing_factor=0.1),
    "SFT, prompt": partial(sft, adapter=_PROMPT),
}
