"""The KTO and GRPO trainers of `wholebatch.integrations.trl`. `benchmarks/trl_options.py` has more cases."""

from functools import partial
from types import SimpleNamespace

import peft
import pytest
import transformers
import trl
from integrations import against_trl, kit
from integrations import trl_unpaired_cases as cases
from language_models import notices

import wholebatch as wb
import wholebatch.integrations.trl as drop_ins

QUICK = {"bf16": False, "gradient_accumulation_steps": 4, "max_steps": 1}


@pytest.mark.parametrize(("world", "chosen"), [(1, cases.FEW), (2, cases.FEW), (2, cases.MORE | cases.OWN_HEAD)])
def test_gradients_and_logs_are_those_of_the_stock_trainer_on_the_whole_batch(world, chosen):
    against_trl.assert_equal(chosen, world)


def test_a_step_may_have_several_generation_batches_and_an_evaluation_any_batch_size():
    chosen = {"GRPO": partial(cases.grpo, num_generations=2, reuse=0.5)}
    against_trl.assert_equal(chosen, 2, cut={"generated_at_once": 5}, metrics=False)


def own_objective(trainers, **settings):
    options = {} if trainers is trl else {"objective": wb.losses.grpo(0.1, clip=(0.98, 1.02))}
    changes = {"beta": 0.1, "use_bias_correction_kl": False, "num_iterations": 2, "epsilon": 0.02, "max_steps": 3}
    return cases.grpo(trainers, adapter="off", tools=True, options=options, **settings | changes)


def test_an_objective_gets_the_columns_of_the_ready_made_loss():
    against_trl.assert_equal({"objective": own_objective}, metrics=False)


def shared_prompts():
    trainer, seen = cases.grpo(drop_ins, adapter="off", beta=0.1, **QUICK | {"max_steps": 3}), []

    class Forget(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            seen.clear()

    trainer.add_callback(Forget())
    layer = trainer.model.get_input_embeddings()
    layer.register_forward_hook(lambda _, ids, states: seen.append(ids[0].numel()))
    with notices():
        trainer.train()
    prompts = sum(len(prompt.split()) for prompt in trainer.train_dataset[4:6]["prompt"])
    assert 0 < sum(seen) <= 2 * (prompts + 8 * trainer.state.log_history[2]["completions/mean_length"])


def test_policy_and_reference_each_run_a_prompt_once_and_are_not_tuned_again():
    kit.run(1, shared_prompts)


def refusals():
    def subclass(**methods):
        return SimpleNamespace(GRPOTrainer=type("Own", (drop_ins.GRPOTrainer,), methods))

    def with_images(self, inputs):
        return trl.GRPOTrainer._generate_and_score_completions(self, inputs) | {"images": [[]] * len(inputs)}

    with pytest.raises(ValueError, match="objective="):
        cases.grpo(subclass(_compute_loss=None), **QUICK)
    prompt = {"peft_config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)}
    for trainer, cause in [
        (cases.grpo(subclass(_get_per_token_logps_and_entropies=lambda *_: None), **QUICK), "_get_per_token_logps"),
        (cases.grpo(subclass(_generate_and_score_completions=with_images), **QUICK), "'images'"),
        (cases.grpo(drop_ins, options=prompt, **QUICK), "prompt learning"),
        (cases.kto(drop_ins, reference="off", options=prompt, **QUICK), "prompt learning"),
        (cases.grpo(drop_ins, name="mixtral", entropy_coef=0.1, **QUICK), "router_aux_loss_coef=0"),
    ]:
        kit.assert_refuses(trainer, cause)

    def largest(self, model, inputs, *args, stock=trl.KTOTrainer._compute_loss):
        return stock(self, model, inputs, *args) + self._compute_kl_logps(model, inputs).max()

    trl.KTOTrainer._compute_loss = largest  # As another version of TRL might have it.
    kit.assert_refuses(cases.kto(drop_ins, **QUICK), "not a mean")


def test_what_cannot_be_exact_is_refused():
    kit.run(1, refusals)


def other_versions():
    stock = trl.GRPOTrainer._compute_loss
    trl.GRPOTrainer._compute_loss = lambda self, model, inputs: (stock(self, model, inputs) + 1) ** 2
    whole = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    made = (cases.grpo(trainers, **QUICK | sizes) for trainers, sizes in ((drop_ins, {}), (trl, whole)))
    [(_, ours)], [(_, theirs)] = (kit.train(trainer)[1] for trainer in made)
    assert kit.error(ours, theirs) < 1e-4


def test_a_grpo_loss_that_is_no_mean_runs_on_the_whole_batch():
    kit.run(1, other_versions)
