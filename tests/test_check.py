import random
from unittest import mock

import language_models as lm
import pytest
import ranks
import torch
import toys
from distributed import engines
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

import wholebatch as wb
from wholebatch import schedule, terms
from wholebatch.distributed.replicas import GradReducer
from wholebatch.fast import lora


def checked(kind):
    build, objective, case = {
        "mean": (toys.Tagger, toys.tagging, toys.mean_case),
        "coupled": (toys.Towers, toys.matching, toys.coupled_case),
    }[kind]
    errors = []
    for seed in range(3, 15):
        generator, model = random.Random(seed), build(dropout=0.5)
        step, (batch, _) = wb.Step(model, objective(), **toys.any_limits(generator)), case(generator)
        step.backward(batch)
        before, state = toys.gradients(model), torch.get_rng_state()
        try:
            report = step.check(batch)
        except ValueError as error:
            assert "nothing to c" in str(error)
            continue
        assert report.ok and "matches" in str(report)
        toys.assert_same(toys.gradients(model), before, tolerance=0)
        assert torch.equal(torch.get_rng_state(), state) and all(module.training for module in model.modules())
        errors.append(report.error)
    return errors


@pytest.mark.parametrize("kind", ["mean", "coupled"])
def test_a_right_objective_passes_and_the_check_leaves_no_trace(kind):
    first, second = ranks.run(2, checked, kind)
    assert first == second and len(first) > 6 and max(first) < 1e-9


@pytest.mark.parametrize(("times_count", "ok"), [(True, True), (False, False)])
def test_a_total_that_is_a_mean_is_caught_and_a_right_bert_is_not(times_count, ok):
    config = BertConfig(vocab_size=9, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    batch = {"input_ids": torch.randint(9, (8, 5)), "labels": torch.arange(8) % 2}

    def total(model, micro):
        return model(**micro).loss * (len(micro["labels"]) if times_count else 1)

    report = wb.Step(BertForSequenceClassification(config), wb.Mean(total, lambda x: len(x["labels"]))).check(batch)
    assert report.ok == ok == (report.error <= report.tolerance)
    assert ("does `total` return a mean" in str(report)) != ok


def test_batch_norm_fails_and_keeps_its_buffers():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    with pytest.warns(wb.Notice):
        report = wb.Step(model, wb.Mean(lambda m, x: m(x).exp().sum(), len)).check(torch.randn(8, 3))
    assert not report.ok and "BatchNorm" in str(report)
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()


def test_only_the_rows_that_fit_are_compared():
    step = wb.Step(nn.Linear(3, 1), wb.Mean(lambda m, x: m(x).exp().sum(), len), memory=1)
    report = step.check(torch.randn(50, 3))
    assert report.ok and report.rows == 2


def verdict(kind, model=None):
    build, objective = {"mean": (toys.Tagger, toys.tagging), "coupled": (toys.Towers, toys.matching)}[kind]
    rows = toys.collate(toys.examples(random.Random(toys.place()[0]), 4))
    batch = rows if kind == "mean" else {"query": rows, "doc": rows, "target": torch.arange(4)}
    return wb.Step(model or build(), objective(), micro_rows=2).check(batch)


FAULTS = {
    "reducer": (GradReducer, "commit", lambda self, own=GradReducer.commit: own(self, 1 / 8)),
    "no reduction": (torch.distributed, "all_reduce", lambda *args, **kwargs: mock.Mock()),
    "weights": (terms.Terms, "add", lambda *args, own=terms.Terms.add, part: own(*args, part=8 * part)),
    "a lost pass": (
        schedule.Tape,
        "backward",
        lambda *args, last, own=schedule.Tape.backward: last and own(*args, last=last),
    ),
}


def planted(kind):
    found = {"none": verdict(kind).error}
    for name, fault in FAULTS.items():
        with mock.patch.object(*fault):
            found[name] = verdict(kind).error
    return found


@pytest.mark.parametrize("kind", ["mean", "coupled"])
def test_a_fault_in_the_step_itself_is_found(kind):
    for errors in ranks.run(2, planted, kind):
        assert errors.pop("none") < 1e-9 and errors["reducer"] == pytest.approx(7) and min(errors.values()) > 0.1


def wrongly_summed(engine):
    model = engines.under(engine, toys.Tagger()).model
    assert verdict("mean", model).error < 1e-5
    with mock.patch.object(type(wb.Step(model, toys.tagging())._engine), "gain", 8.0):
        assert verdict("mean", model).error > 2


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_a_wrong_factor_under_a_sharded_engine_is_found(engine):
    engines.run(engine, wrongly_summed)


def language_model_error(model, batch):
    with lm.notices():
        return wb.Step(model, wb.losses.causal_lm(), micro_rows=3).check(batch).error


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_language_model_is_compared_with_its_own_loss(name):
    model, rows = lm.build(name), lm.examples()
    [window] = wb.windows([lm.collate(rows[:2]), lm.collate(rows[3:])], 2)
    assert language_model_error(model, window) < 3e-5
    # A term that only long rows have, which no trial of `causal_lm()` shows.
    own = model.loss_function
    model.loss_function = lambda logits, *args, **rest: own(logits, *args, **rest) * (1 + (logits.shape[1] > 20))
    assert language_model_error(model, window) > 0.4


def test_what_happens_only_in_training_mode_is_checked():
    class Centred(nn.Module):
        def forward(self, x):
            return x - self.training * x.mean(0)

    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), Centred(), nn.Linear(4, 1))
    step, batch = wb.Step(model, wb.Mean(lambda model, x: model(x).exp().sum(), len)), torch.randn(8, 3)
    assert not step.check(batch).ok
    model[2].eval()
    assert step.check(batch).ok and [layer.training for layer in model] == [True, True, False, True]


@pytest.mark.parametrize(
    "keys", [["input_ids"], ["input_ids", "shift_labels"], ["input_ids", "labels", "position_ids"]]
)
def test_batches_whose_targets_are_not_plain_labels(keys):
    ids = torch.randint(3, 60, (4, 8))
    batch = {
        "input_ids": ids,
        "labels": ids,
        "shift_labels": ids.flip(1),
        "position_ids": torch.arange(32).view(4, 8) % 4,
    }
    assert language_model_error(lm.build("llama"), {key: batch[key] for key in keys}) < 3e-5


def test_a_fast_path_that_goes_wrong_after_its_trial_is_found(monkeypatch):
    step, batch = wb.Step(lm.adapt(lm.build("llama")), wb.losses.causal_lm()), lm.collate(lm.examples())
    assert step.check(batch).ok
    monkeypatch.setattr(lora._Adapted, "apply", lambda *args, own=lora._Adapted.apply: own(*args[:6], 1.0, args[7]))
    assert not step.check(batch).ok


def test_the_rows_that_fit_are_whole_groups():
    pairs = wb.Mean(lambda model, x: model(x).view(-1, 3).prod(1).sum(), len)
    report = wb.Step(nn.Linear(3, 1), pairs, memory=1).check(wb.Rows(torch.randn(12, 3), torch.stack, group_size=3))
    assert report.error < 1e-5 and report.rows == 6
