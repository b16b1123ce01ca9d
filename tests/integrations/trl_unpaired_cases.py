"""TRL's KTO and GRPO trainers with each option that bears on the loss, as cases for `against_trl`."""

import os
import random
import tempfile
from functools import partial
from types import SimpleNamespace

import datasets
import language_models
import tiny
import trl
from integrations.against_trl import BATCH, ROWS
from integrations.trl_cases import _build, _lora, _stored, model, pairs, trained

from wholebatch.distributed.communicator import Communicator

END, WORDS = 3, range(4, 40)


def _loaded(name):
    """TRL loads a reference from where the model came."""
    model(name).save_pretrained(folder := tempfile.mkdtemp(dir=os.getcwd()))
    return Communicator().all_gather_or_raise(folder)[0]


def kto(trainers, name="llama", reference="model", options=None, **settings):
    options = dict(options or {})
    if reference == "model":
        made, options["ref_model"] = model(name), trained(model(name))
    else:
        made, options = model(name), {"peft_config": _lora()} | options
    data = pairs(label=[row % 3 > 0 for row in range(ROWS)]).rename_column("chosen", "completion")
    data = data.remove_columns("rejected")
    data = _stored(data) if settings.get("precompute_ref_log_probs") else data
    return _build(trainers.KTOTrainer, trl.KTOConfig, made, data, settings, **options)


def rollouts(prompts, trainer, tools=False):
    """The same on any layout. Some are truncated, and some tokens have no log-probability from the sampler."""
    found = {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": [], "logprobs": []}
    for row, prompt in enumerate(prompts, trainer.accelerator.process_index * len(prompts)):
        generator = random.Random(f"{prompt} {row % trainer.num_generations} {trainer.state.global_step}")
        ids = generator.choices(WORDS, k=generator.randint(2, 9)) + [END] * (generator.random() < 0.7)
        found["completion_ids"].append(ids)
        found["logprobs"].append([generator.uniform(-5, -3.5) if token % 9 else None for token in ids])
    return found | ({"env_mask": [[x % 3 > 0 for x in ids] for ids in found["completion_ids"]]} if tools else {})


def evens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) + ids[0] / 40 for ids in completion_ids]


def grpo(trainers, name="llama", adapter=None, tools=False, vllm=None, reuse=1, options=None, **settings):
    """`reuse` is the optimizer steps that a generation batch lasts, and `vllm` whether that gives candidates."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    defaults = {"num_generations": 4, "max_completion_length": 12, "shuffle_dataset": False}
    defaults["steps_per_generation"] = max(1, int(reuse * settings["gradient_accumulation_steps"]))
    settings["per_device_eval_batch_size"] = settings.pop("generated_at_once", 64)
    settings = defaults | settings
    prompts = int(3 * BATCH * max(reuse, 1) // settings["num_generations"])
    data = datasets.Dataset.from_dict({"prompt": pairs()["prompt"][:prompts]})
    made = _loaded(name) if settings.get("beta") and not adapter else model(name)
    made = language_models.adapt(made) if adapter == "ref" else made
    given = {"reward_funcs": evens, "peft_config": _lora() if adapter == "off" else None}
    given |= {"rollout_func": partial(rollouts, tools=tools), **(options or {})}
    trainer = _build(trainers.GRPOTrainer, trl.GRPOConfig, made, data, settings, tiny.tokenizer("$A"), **given)
    if vllm is not None:
        _as_if_by_vllm(trainer, vllm)
    return trainer


def _as_if_by_vllm(trainer, candidates):
    def generate(prompts, stock=trainer._generate):
        found = list(stock(prompts))
        if candidates:
            found[5] = [[[token, *range(40, 41 + token % 5)] for token in ids] for ids in found[1]]
        return found

    trainer.use_vllm, trainer._last_loaded_step, trainer._generate = True, -1, generate
    trainer.vllm_generation = SimpleNamespace(sync_weights=list, sleep=list, return_sampling_mask=candidates)


_STALE = {"num_iterations": 2, "epsilon": 0.02, "max_steps": 4}
_GREEDY = {"options": {"rollout_func": None}, "top_k": 1, "beta": 0.5, "adapter": "off"}
_LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")

FEW = {
    "KTO": partial(kto, beta=0.3, undesirable_weight=2.0),
    "GRPO, stale, with tools and the adapter off": partial(
        grpo, adapter="off", beta=0.1, tools=True, temperature=0.8, **_STALE
    ),
}
MORE = {
    "KTO, precomputed with the adapter off": partial(kto, reference="off", precompute_ref_log_probs=True),
    "GRPO, bnpo on GPT-2, truncated, with a reference": partial(
        grpo, name="gpt2", loss_type="bnpo", beta=0.1, mask_truncated_completions=True, disable_dropout=True
    ),
    "GRPO, high entropy only, by vLLM": partial(grpo, top_entropy_quantile=0.4, temperature=0.7, vllm=False),
    "GRPO, generating": partial(grpo, **_GREEDY),
}
OWN_HEAD = {
    "GRPO, adaptive entropy": partial(grpo, use_adaptive_entropy=True, entropy_target=9.0, entropy_coef_delta=0.3)
}
REST = {
    "KTO, apo_zero_unpaired": partial(kto, loss_type="apo_zero_unpaired", desirable_weight=1.5),
    "KTO, balance loss": partial(kto, name="mixtral", router_aux_loss_coef=0.25),
    "KTO, cut, with a synchronised reference": partial(kto, max_length=26, sync_ref_model=True, ref_model_sync_steps=1),
    "KTO, predictions": partial(kto, options={"compute_metrics": lambda found: {"rows": len(found.predictions)}}),
    "GRPO": grpo,
    "GRPO, a group on two processes": partial(grpo, num_generations=8, scale_rewards="batch", pad_to_multiple_of=16),
    "GRPO, ref adapter": partial(grpo, adapter="ref", beta=0.2, use_bias_correction_kl=False, temperature=1.3),
    "GRPO, synchronised reference": partial(grpo, beta=0.2, sync_ref_model=True, ref_model_sync_steps=1),
    "GRPO, delta and an off-policy mask": partial(grpo, delta=1.03, off_policy_mask_threshold=0.1, **_STALE),
    "GRPO, entropy bonus": partial(grpo, entropy_coef=0.2, top_entropy_quantile=0.5, loss_type="grpo"),
    "GRPO, head in fp32": partial(grpo, cast_lm_head_to_fp32=True, beta=0.1),
    "GRPO, balance loss": partial(grpo, name="mixtral", router_aux_loss_coef=0.25, mask_truncated_completions=True),
    "GRPO, OPT": partial(grpo, name="opt", disable_dropout=True),
    "GRPO, vLLM's candidates": partial(
        grpo, vllm=True, vllm_importance_sampling_mode="token_truncate", beta=0.1, **_STALE
    ),
    **{
        f"GRPO, {kind} by {level}": partial(grpo, loss_type=kind, importance_sampling_level=level, tools=True, **_STALE)
        for kind in _LOSS_TYPES
        for level in ("token", "sequence")
    },
    **{
        f"GRPO, vLLM's {mode}": partial(
            grpo, vllm=False, vllm_importance_sampling_mode=mode, mask_truncated_completions=True
        )
        for mode in ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
    },
}
ONE_PROCESS = {"GRPO, two steps to a generation": partial(grpo, reuse=2)}
"""Each process shuffles its own rows among the steps, so on two the steps have other rows than on one."""
