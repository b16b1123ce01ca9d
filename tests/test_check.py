import random

import pytest
import ranks
import torch
import toys
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

import wholebatch as wb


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
