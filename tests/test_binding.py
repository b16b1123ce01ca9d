"""When a step binds its objective again."""

import copy

import language_models as lm
import peft
import pytest
import ranks
import torch
import toys
from torch import nn

import wholebatch as wb

ROWS = lm.examples()


def each(suffix, change):
    return lambda model: [change(part) for name, part in list(model.named_modules()) if name.endswith(suffix)]


def new_head(model):
    model.lm_head = copy.deepcopy(model.lm_head)
    nn.init.normal_(model.lm_head.weight)


CHANGES = {
    "a hook on the head": (
        "llama",
        each("lm_head", lambda head: head.register_forward_hook(lambda *call: call[2] / 2)),
    ),
    "a new head": ("llama", new_head),
    "more tokens": ("llama", lambda model: model.resize_token_embeddings(72, mean_resizing=False)),
    "another epsilon": ("llama", each("norm", lambda norm: setattr(norm, "variance_epsilon", 1e-1))),
    "another activation": ("llama", each("mlp", lambda mlp: setattr(mlp, "act_fn", nn.ReLU()))),
    "another soft cap": ("gemma2", lambda model: setattr(model.config, "final_logit_softcapping", 1.0)),
    "adapters": (
        "llama",
        lambda model: model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)),
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_a_model_that_changes_after_the_first_step_stays_exact(name):
    kind, change = CHANGES[name]
    model = lm.build(kind)
    step = wb.Step(model, wb.losses.causal_lm())
    step.backward(lm.collate(ROWS))
    model.zero_grad()
    change(model)
    got = step.backward(lm.collate(ROWS)).loss, lm.take_gradients(model)
    assert lm.error(got, lm.outcome(model, lm.per_row_loss(model, ROWS))) < 1e-4


def test_a_key_that_only_a_later_collate_adds_brings_its_term():
    model, asked = lm.build("mixtral", output_router_logits=False), {"output_router_logits": False}
    step, batch = wb.Step(model, wb.losses.causal_lm()), wb.Rows(ROWS, lambda rows: lm.collate(rows) | asked)
    assert step.evaluate(batch).terms.keys() == {"loss"}
    asked["output_router_logits"] = True
    got = step.backward(batch).loss, lm.take_gradients(model)
    assert lm.error(got, lm.outcome(model, model(**lm.collate(ROWS), **asked).loss)) < 1e-4


class Counted(wb.Objective):
    binds = 0

    def bind(self, context):
        self.binds += 1
        context.sample("")  # It communicates, so a process that bound alone would never return.
        return wb.Mean(lambda model, micro: model(micro["x"]).sum(), lambda micro: len(micro["x"]))


class Busy(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def test_training_modes_and_the_models_own_counters_do_not_bind_again():
    model, objective = Busy(2, 2), Counted()
    step, optimizer = wb.Step(model, objective), torch.optim.SGD(model.parameters())
    for rows in (1, 2, 3):
        model.train(rows != 2)
        step.backward({"x": torch.ones(rows, 2)})
        optimizer.step()
    assert objective.binds == 1


def test_forms_of_batch_that_alternate_are_bound_once_each():
    step = wb.Step(nn.Linear(2, 2), objective := Counted())
    for extra in [{}, {"weight": torch.ones(1)}] * 3:
        step.backward({"x": torch.ones(1, 2)} | extra)
    assert objective.binds == 2


def changed_on_one():
    model, objective, second = nn.Linear(2, 2), Counted(), toys.place()[0] == 1
    step, batch, binds = wb.Step(model, objective), {"x": torch.ones(1, 2)}, []
    for change in (lambda: None, lambda: model.register_forward_hook(print), lambda: batch.update(flag=True)):
        if second:
            change()
        step.backward(batch)
        binds.append(objective.binds)
    return binds


def test_a_change_on_one_process_binds_all_again():
    assert ranks.run(2, changed_on_one) == [[1, 2, 3]] * 2


def test_an_attribute_that_changes_before_every_step_is_named():
    step = wb.Step(model := nn.Linear(2, 2), Counted())
    with pytest.warns(wb.Notice, match="`seen`"):
        for model.seen in range(5):
            step.backward({"x": torch.ones(1, 2)})


def test_optimizations_follow_the_model():
    step = wb.Step(model := lm.build("llama"), wb.losses.causal_lm())
    step.evaluate(lm.collate(ROWS))
    assert step.optimizations["head"] == "on"
    model.lm_head.register_forward_hook(lambda *call: call[2].cumsum(1))
    with pytest.warns(wb.Notice):
        step.evaluate(lm.collate(ROWS))
    assert step.optimizations["head"] != "on"


def test_a_batch_that_the_last_binding_cannot_even_count_is_bound_anew():
    class ByKey(wb.Objective):
        def bind(self, context):
            [key] = context.sample("")
            return wb.Mean(lambda model, micro: micro[key].sum(), lambda micro: len(micro[key]))

    step = wb.Step(nn.Linear(1, 1), ByKey())
    assert [step.evaluate({key: torch.full((2,), value)}).loss for key, value in [("a", 1.0), ("b", 2.0)]] == [1, 2]
