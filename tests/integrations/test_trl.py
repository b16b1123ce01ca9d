"""The mixin on TRL's supervised trainer."""

import datasets
import pytest
import tiny
import transformers
from integrations import heads, kit
from trl import SFTConfig, SFTTrainer

import wholebatch as wb
from wholebatch.integrations.transformers import WholeBatchMixin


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
