import random
from functools import partial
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
from wholebatch import binding, schedule, terms
from wholebatch.batching import microbatches
from wholebatch.batching.outputs import PassOutputs
from wholebatch.distributed.replicas import GradReducer
from wholebatch.fast import carry, head, lora, rotary, tail
from wholebatch.fast import rows as row_paths
from wholebatch.fast.cpu import products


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


@pytest.mark.parametrize("batch_norm", ["exact", "per-pass"])
def test_batch_norm_fails_only_for_each_pass_and_keeps_its_buffers(batch_norm):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    step = wb.Step(model, wb.Mean(lambda m, x: m(x).exp().sum(), len), batch_norm=batch_norm)
    report = step.check(torch.randn(8, 3))
    assert report.ok == (batch_norm == "exact") == ("BatchNorm" not in str(report))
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


def wrapped(owner, name, change):
    """A patch that calls `change(original, *args)`."""
    own = getattr(owner, name)
    return owner, name, lambda *args, **kwargs: change(partial(own, **kwargs), *args)


def rolled(own, *args):
    return {path: grad.roll(1, 0) for path, grad in own(*args).items()}


EITHER = {
    "a reducer that multiplies by 8": wrapped(GradReducer, "commit", lambda own, self, *rest: own(self, 1 / 8)),
    "no reduction": (torch.distributed, "all_reduce", lambda *args, **kwargs: mock.Mock()),
    "a wrong weight": wrapped(terms.Terms, "add", lambda own, *args: {k: 2 * x for k, x in own(*args).items()}),
    "a lost pass": wrapped(schedule.Tape, "backward", lambda own, *args: own.keywords["last"] and own(*args)),
}
FAULTS = {
    "mean": {
        "a count that is one too large": wrapped(
            binding, "read_counts", lambda own, count: {name: n + 1 for name, n in own(count).items()}
        ),
        "one process's counts alone": wrapped(binding, "add_up", lambda own, parts: own(list(parts)[:1])),
        "a row that the plan leaves out": wrapped(microbatches, "plan", lambda own, *args: [x[1:] for x in own(*args)]),
    },
    "coupled": {
        "gradients that go to other rows": wrapped(PassOutputs, "split", rolled),
        "a replay whose gradient is lost": (schedule.Tape, "_replay", lambda *args: {}),
        "a replay that counts twice": wrapped(
            schedule.Tape, "_replay", lambda own, *args: {path: 2 * x for path, x in own(*args).items()}
        ),
    },
}


def planted(kind):
    found = {"none": verdict(kind).error}
    for name, fault in (EITHER | FAULTS[kind]).items():
        with mock.patch.object(*fault):
            found[name] = verdict(kind).error
    return found


@pytest.mark.parametrize("kind", ["mean", "coupled"])
def test_a_fault_in_the_step_itself_is_found(kind):
    for errors in ranks.run(2, planted, kind):
        assert errors.pop("none") < 1e-9 and errors["a reducer that multiplies by 8"] == pytest.approx(7)
        assert not [name for name, error in errors.items() if error < 0.05]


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


def steeper(function):
    """A patch that leaves the function's result right, and makes its gradients a tenth too large."""
    own = function.backward
    return function, "backward", staticmethod(lambda *args: tuple(x if x is None else 1.1 * x for x in own(*args)))


def narrower(own, self, micro):
    micro = own(self, micro)
    mask = micro.inputs["attention_mask"]
    return micro._replace(inputs=micro.inputs | {"attention_mask": mask * (torch.arange(mask.shape[1]) != 1)})


FAST_FAULTS = {
    "trim": wrapped(row_paths.Trim, "prepare", narrower),
    "pack": (row_paths.Packing, "apply", lambda *args: []),  # The rows see each other.
    "share": wrapped(carry.Carry, "read", lambda own, self, key, _: own(self, key, False)),
    "tail": wrapped(tail.Tail, "_forward", lambda own, self, block, reads, states: own(self, block, reads[1:], states)),
    "head": steeper(head._LinearLogprobs),
    "lora": wrapped(lora._Adapted, "apply", lambda own, *args: own(*args[:6], 1.0, args[7])),
    "rotary": steeper(rotary._Rotation),
    "onednn": steeper(products._Linear),
}


@pytest.mark.parametrize("path", FAST_FAULTS)
def test_a_fast_path_that_goes_wrong_after_its_trial_is_found(monkeypatch, path):
    monkeypatch.setattr(products, "onednn_is_faster", lambda: path == "onednn")
    monkeypatch.setattr(products, "_NARROWEST", 8)
    allowed = {path, *(["pack"] if path in ("share", "tail") else [])} - {"onednn"}
    step = wb.Step(lm.adapt(lm.build("llama")), wb.losses.causal_lm(fast=allowed))
    rows = lm.examples((30, 9, 26, 2, 17, 2) if path == "share" else (30, 9, 26, 2, 17, 25, 6))
    batch = lm.collate(sorted(rows, key=lambda row: len(row["labels"])))
    assert step.check(batch).ok and step.optimizations[path] == "on"
    monkeypatch.setattr(*FAST_FAULTS[path])
    assert not step.check(batch).ok


def test_the_rows_that_fit_are_whole_groups():
    pairs = wb.Mean(lambda model, x: model(x).view(-1, 3).prod(1).sum(), len)
    report = wb.Step(nn.Linear(3, 1), pairs, memory=1).check(wb.Rows(torch.randn(12, 3), torch.stack, group_size=3))
    assert report.error < 1e-5 and report.rows == 6
