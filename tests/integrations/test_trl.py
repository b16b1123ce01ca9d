"""The mixin on each of TRL's trainers: exact, or refused before training."""

import importlib
import re
import warnings
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import transformers
import trl
from integrations import heads, kit
from trl import SFTConfig, SFTTrainer

import wholebatch as wb
from wholebatch.integrations.transformers import WholeBatchMixin
from wholebatch.integrations.transformers._refusals import _PAIRWISE


class Trainer(WholeBatchMixin, SFTTrainer):
    pass


ROWS = [row | {"labels": [-100, *row["labels"][1:]]} for row in heads.rows("words")]


def trainer(model, objective=None, **changes):
    arguments = kit.arguments(SFTConfig, bf16=False, dataset_kwargs={"skip_prepare_dataset": True}, **changes)
    data = datasets.Dataset.from_list(ROWS)
    words = tiny.tokenizer()
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data, processing_class=words, objective=objective)


def supervised():
    for options in ({}, {"padding_free": True, "max_length": None}, {"objective": wb.losses.causal_lm()}):
        made = trainer(heads.llama().float(), **options)
        kit.assert_trains_exactly(made, ROWS, heads.loss, 1e-4, twin=heads.llama().float())
        assert made.evaluate()["eval_loss"] == pytest.approx(heads.loss(made.model, ROWS).item(), rel=1e-5)
        assert ("mean_token_accuracy" in made.state.log_history[0]) == ("objective" not in options)

    def balanced(model, rows):
        model.router_aux_loss_coef = 0.25
        return model(**heads.collate(rows), output_router_logits=True).loss

    def experts():
        return heads.build("mixtral", transformers.AutoModelForCausalLM, output_router_logits=False).float()

    kit.assert_trains_exactly(trainer(experts(), router_aux_loss_coef=0.25), ROWS, balanced, 1e-4, twin=experts())


@kit.WORLDS
def test_sft_trainer_is_exact(world):
    kit.run(world, supervised)


def noisy():
    for options, width in (({}, max), ({"padding_free": True, "max_length": None}, sum)):
        made = trainer(heads.llama().float(), neftune_noise_alpha=5, max_steps=1, **options)
        kit.assert_whole_batch_noise(made, ROWS[:6], width)


def test_neftune_goes_by_the_whole_batch_with_or_without_padding():
    kit.run(1, noisy)


def several_gpus_in_one_process():
    made = trainer(heads.llama().float(), num_train_epochs=1)
    made.args._n_gpu = 2
    made._wrap_model = lambda model, **_: model  # The step leaves `DataParallel` out.
    kit.assert_trains_exactly(made, ROWS, heads.loss, 1e-4, twin=heads.llama().float())


def test_the_count_is_not_divided_among_the_gpus_of_one_process():
    kit.run(1, several_gpus_in_one_process)


def mixed(kind):
    return type("Mixed", (WholeBatchMixin, kind), {})


def preference(kind, config, count=7, **changes):
    texts = [" ".join(f"w{token % 40}" for token in row["input_ids"]) for row in heads.rows("class", 3 * count)]
    prompts, chosen, rejected = (texts[part::3] for part in range(3))
    columns = {"prompt": [f"{text} " for text in prompts], "chosen": chosen, "rejected": rejected}
    if config is trl.KTOConfig:
        columns = {"prompt": columns["prompt"], "completion": chosen, "label": [row % 3 > 0 for row in range(count)]}
    data, options = datasets.Dataset.from_dict(columns), {"processing_class": tiny.tokenizer("$A")}
    if config is trl.RewardConfig:
        model = heads.build("llama", transformers.AutoModelForSequenceClassification, num_labels=1).float()
    else:
        model, options["ref_model"] = heads.llama().float(), heads.llama().float()
        for parameter in model.parameters():  # As after some training.
            parameter.data += torch.randn_like(parameter) / 20
    settings = {"bf16": False, "num_train_epochs": 1, "gradient_accumulation_steps": 2} | changes
    return kind(model, args=kit.arguments(config, **settings), train_dataset=data, eval_dataset=data, **options)


PREFERENCES = {
    trl.RewardTrainer: (trl.RewardConfig, {"center_rewards_coefficient": 0.1}),
    trl.DPOTrainer: (trl.DPOConfig, {"loss_type": sorted(_PAIRWISE), "label_smoothing": 0.1, "ld_alpha": 0.5}),
    trl.KTOTrainer: (trl.KTOConfig, {"loss_type": "apo_zero_unpaired", "undesirable_weight": 2.0}),
}


def preferences(whole):
    """With `whole`, TRL's own trainers run each global batch as one micro-batch."""
    found = []
    for kind, (config, changes) in PREFERENCES.items():
        sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 11, "gradient_accumulation_steps": 1}
        made = preference(kind if whole else mixed(kind), config, 11, **changes | (sizes if whole else {}))
        record = kit.Record()
        made.add_callback(record)
        made.train()
        found.append(([grads for _, grads in record.states], made.evaluate()["eval_loss"]))
    return found


def test_preference_trainers_equal_their_stock_forms_on_the_whole_batch():
    [expected] = kit.run(1, preferences, True)
    for found in kit.run(2, preferences, False):
        for (ours, our_loss), (theirs, their_loss) in zip(found, expected, strict=True):
            assert len(ours) == len(theirs) == 2 and max(map(kit.error, ours, theirs)) < 1e-4
            assert our_loss == pytest.approx(their_loss, rel=1e-4)


def coupling_options():
    kit.assert_refuses(preference(mixed(trl.KTOTrainer), trl.KTOConfig), "apo_zero_unpaired.*integrations.trl")
    for loss in ("aot", "sft"):
        kit.assert_refuses(preference(mixed(trl.DPOTrainer), trl.DPOConfig, loss_type=[loss]), "Choose loss_type")
    with pytest.raises(ValueError, match=r"integrations\.trl\.GRPOTrainer"):
        mixed(trl.GRPOTrainer)()
    with pytest.raises(ValueError, match="objective="):
        mixed(type("Own", (trl.DPOTrainer,), {"_compute_loss": None}))()


def test_options_under_which_rows_see_each_other_are_refused():
    kit.run(1, coupling_options)


def test_every_other_trainer_is_refused_before_it_is_built():
    root, tested, refused = Path(trl.__file__).parent, (SFTTrainer, *PREFERENCES), set()
    for file in sorted(root.rglob("*.py")):
        for name in re.findall(r"^class ([A-Z]\w*Trainer)\(", file.read_text(), re.MULTILINE):
            module = ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
            try:
                with warnings.catch_warnings(action="ignore"):
                    kind = getattr(importlib.import_module(module), name)
            except ImportError:  # It needs a package that is not installed.
                continue
            methods = {key for key, value in vars(kind).items() if callable(value) and not key.endswith("__")}
            if kind not in tested and not (kind.__base__ in tested and not methods):
                with pytest.raises(ValueError, match=r"without the mixin|objective="):
                    mixed(kind)()
                refused.add(name)
    assert {"GRPOTrainer", "RLOOTrainer", "GKDTrainer", "ORPOTrainer"} <= refused
