"""The SFT, DPO and reward trainers of `wholebatch.integrations.trl`. `benchmarks/trl_options.py` has more cases."""

from types import SimpleNamespace

import pytest
import transformers
import trl
from integrations import against_trl, kit
from integrations import trl_cases as cases

import wholebatch.integrations.trl as drop_ins

QUICK = {"bf16": False, "max_steps": 2}


@pytest.mark.parametrize(("world", "chosen"), [(1, cases.FEW), (2, cases.FEW), (2, cases.MORE)])
def test_gradients_and_logs_are_those_of_the_stock_trainer_on_the_whole_batch(world, chosen):
    against_trl.assert_equal(chosen, world)


def shared_prompts():
    trainer, seen = cases.dpo(drop_ins, reference="off", gradient_checkpointing=False, **QUICK), []

    class Forget(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            seen.clear()

    trainer.add_callback(Forget())
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, states: seen.append(ids[0].numel()))
    trainer.train()
    rows = trainer.train_dataset[6:12]
    assert (
        0 < sum(seen) <= 2 * sum(len(ids) for name in ("prompt", "chosen", "rejected") for ids in rows[f"{name}_ids"])
    )


def test_policy_and_reference_each_run_a_prompt_once():
    kit.run(1, shared_prompts)


def packed():
    for options in ({"packing": True, "max_length": 48}, {"padding_free": True, "max_length": None}):
        found = []
        for rows, multiple in ((1, None), (2, 16)):
            sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 4 // rows}
            trainer = cases.sft(drop_ins, name="mixtral", pad_to_multiple_of=multiple, **sizes, **options, **QUICK)
            trainer.train()
            found.append({name: trainer.state.log_history[1][name] for name in ("loss", "aux_loss", "num_tokens")})
        assert found[1] == pytest.approx(found[0], rel=1e-5)


def test_the_padding_of_packed_rows_counts_nowhere():
    kit.run(1, packed)


def unknown_losses():
    stock = trl.RewardTrainer.compute_loss

    def normalised(self, model, inputs, **options):
        return stock(self, model, inputs) / model(**inputs).logits.std()

    def other_input(self, model, inputs, **options):
        return stock(self, model, inputs) + model(input_ids=inputs["input_ids"].flip(1)).logits.mean()

    def hidden(self, model, inputs, **options):
        return stock(self, model, inputs) + model(**inputs).hidden_states[-1].mean()

    with pytest.raises(ValueError, match="objective="):
        type("Own", (drop_ins.DPOTrainer,), {"compute_loss": hidden})()
    for loss, cause in ((normalised, "not a mean"), (other_input, "other inputs"), (hidden, "hidden_states")):
        trl.RewardTrainer.compute_loss = loss  # As another version of TRL might have it.
        kit.assert_refuses(cases.reward(drop_ins, **QUICK), cause)
    kit.assert_refuses(cases.dpo(drop_ins, name="mixtral", loss_type="aot", **QUICK), "router_aux_loss_coef=0")

    def doubled(self, model, inputs, **options):
        return 2 * trl.SFTTrainer.compute_loss(self, model, inputs, **options)

    own = SimpleNamespace(SFTTrainer=type("Own", (drop_ins.SFTTrainer,), {"compute_loss": doubled}))
    once, twice = (cases.sft(trainers, bf16=False).evaluate()["eval_loss"] for trainers in (drop_ins, own))
    assert twice == pytest.approx(2 * once)


def test_a_loss_that_is_not_the_known_one_is_followed_or_refused():
    kit.run(1, unknown_losses)
