"""Denominators."""

import random

import pytest
import ranks
import torch
import torch.nn.functional as F
import toys
from torch import nn

import wholebatch as wb


class Weight(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.w, self.unused = nn.Parameter(torch.ones((), dtype=dtype)), nn.Parameter(torch.ones(2, dtype=dtype))


def masked_mean():
    return wb.Mean(lambda model, x: (model.w * x).sum(), lambda x: (x != 0).sum())


def on_ranks(shares):
    model = Weight()
    step = wb.Step(model, masked_mean(), micro_rows=1)
    batch = torch.tensor(shares[toys.place()[0]], dtype=torch.float64)
    return step.evaluate(batch).loss, step.backward(batch), model.w.grad.item(), model.unused.grad


@pytest.mark.parametrize(
    "shares", [[[[4, 0, 0], [2, 2, 2]]], [[[4, 0, 0]], [[2, 2, 2]]], [[[0, 0, 0]], [], [[4, 0, 0], [2, 2, 2]]]]
)
def test_targets_are_averaged_not_passes_or_ranks(shares):
    for evaluated, result, gradient, unused in ranks.run(len(shares), on_ranks, shares):
        assert (evaluated, result.loss, gradient, unused) == (2.5, 2.5, 2.5, None)
        assert (result.terms, result.counts) == ({"loss": 2.5}, {"loss": 4})


def test_a_short_last_batch_has_its_own_count():
    model = Weight()
    step, found = wb.Step(model, masked_mean()), []
    for batch in wb.Batches([torch.ones(())] * 5, 4, torch.stack):
        model.zero_grad()
        found.append((step.backward(batch).counts["loss"], model.w.grad.item()))
    assert found == [(4, 1), (1, 1)]


def test_a_masked_row_alone_adds_nothing_even_where_its_mean_is_nan():
    rows = [{"input_ids": [1, 2], "labels": [-100, -100]}, {"input_ids": [3, 4], "labels": [1, 2]}]

    def total(model, micro):
        return toys.tagging_total(model, micro) / toys.tagging_count(micro) * toys.tagging_count(micro)

    model = toys.Tagger()
    loss, expected = toys.reference(model, toys.plain_tagging(rows))
    result = wb.Step(model, wb.Mean(total, toys.tagging_count), micro_rows=1).backward(toys.collate(rows))
    assert result.loss == pytest.approx(loss, rel=1e-12)
    toys.assert_same(toys.gradients(model), expected)


def without_targets():
    model = Weight()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    step = wb.Step(model, masked_mean())
    for batch in (torch.zeros(2, 3), [], None):
        with pytest.warns(wb.Notice, match="no gradient"):
            assert step.backward(batch).counts == {"loss": 0}
        optimizer.step()
    return model.w.item(), len(optimizer.state)


@pytest.mark.parametrize("world", [1, 2])
def test_a_step_without_targets_changes_nothing(world):
    assert ranks.run(world, without_targets) == [(1, 0)] * world


def terms():
    def total(model, x):
        return {"a": (model.w * x).sum(), "b": (model.w**2 * x[:, 0]).sum(), "hits": (x > 3).sum(), "none": model.w}

    def count(x):
        return {"a": x.numel(), "b": 0.5 * len(x), "hits": x.numel(), "none": 0}

    model, x = Weight(), torch.arange(6.0).view(3, 2)
    step = wb.Step(model, wb.Mean(total, count, weights={"b": 0.25, "hits": 0}), micro_rows=2)
    return step.backward(x if toys.place()[0] else x[:0]), model.w.grad.item()


def test_each_term_has_its_own_count_and_weight():
    for result, gradient in ranks.run(2, terms):
        assert result.terms == pytest.approx({"a": 2.5, "b": 4, "hits": 1 / 3, "none": 0})
        assert result.counts == {"a": 6, "b": 1.5, "hits": 6, "none": 0}
        assert (result.loss, gradient) == pytest.approx((3.5, 4.5))


def bf16_passes():
    model, world = Weight(torch.bfloat16), toys.place()[1]
    wb.Step(model, masked_mean(), micro_rows=1).backward(torch.ones(512 // world, dtype=torch.bfloat16))
    return model.w.grad.item(), model.w.grad.dtype


@pytest.mark.parametrize("world", [1, 2])
def test_low_precision_gradients_accumulate_in_fp32(world):
    assert ranks.run(world, bf16_passes) == [(1, torch.bfloat16)] * world


def onto_earlier():
    model = Weight()
    step = wb.Step(model, masked_mean())
    earlier = model.w.grad = torch.tensor(10.0, dtype=torch.float64)
    step.backward(torch.tensor([2.0]))
    step.backward(torch.tensor([3.0]))
    return model.w.grad.item(), model.w.grad is earlier


def test_earlier_gradients_are_added_to_and_not_reduced_again():
    assert ranks.run(2, onto_earlier) == [(15, True)] * 2


def scaled():
    model, scaler = Weight(torch.float32), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    step, found = wb.Step(model, masked_mean(), scaler=scaler), []
    for value in (2.0, 1e38):
        result = step.backward(torch.tensor([value] * toys.place()[0]))
        found += [model.w.grad.item()]
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return found, result.loss < float("inf"), model.w.item(), scaler.get_scale()


def test_a_scaler_scales_and_skips_alike_on_a_rank_without_rows():
    assert ranks.run(2, scaled) == [([2048, float("inf")], True, -1, 512)] * 2


def unusual_parameters():
    model = nn.ModuleDict({"words": nn.Embedding(5, 3, sparse=True), "conv": nn.Conv2d(3, 2, 2)}).double()
    model.conv.to(memory_format=torch.channels_last)
    ids = torch.randint(5, (4, 3, 3))

    def total(model, ids):
        return model.conv(model.words(ids)).square().sum()

    _, expected = toys.reference(model, lambda model: total(model, ids) / 4)
    wb.Step(model, wb.Mean(total, len), micro_rows=1).backward(ids.chunk(2)[toys.place()[0]])
    toys.assert_same(toys.gradients(model), expected)
    return model.words.weight.grad.is_sparse, model.conv.weight.grad.stride() == model.conv.weight.stride()


def test_sparse_and_channels_last_gradients_keep_their_layout():
    assert ranks.run(2, unusual_parameters) == [(True, True)] * 2


@pytest.mark.parametrize(
    ("total", "count", "weights", "message"),
    [
        (lambda model, x: model.w * x, len, None, "one number for all the rows"),
        (lambda model, x: {"a": model.w}, lambda x: {"b": 1}, None, "'a' has no count"),
        (lambda model, x: model.w, lambda x: x > 0, None, "count must return one number"),
        (lambda model, x: model.w, lambda x: -1, None, "not negative"),
        (lambda model, x: {"a": model.w}, len, {"typo": 1}, "typo"),
    ],
)
def test_a_faulty_objective_is_named_and_adds_nothing(total, count, weights, message):
    model = Weight()
    with pytest.raises((TypeError, ValueError), match=message):
        wb.Step(model, wb.Mean(total, count, weights=weights)).backward(torch.ones(3))
    assert model.w.grad is None


def test_autocast_applies_to_every_pass():
    model, seen = nn.Linear(4, 2), []

    def total(model, x):
        seen.append(model(x).dtype)
        return F.relu(model(x)).sum()

    with torch.autocast("cpu", torch.bfloat16):
        step = wb.Step(model, wb.Mean(total, len), micro_rows=2)
        step.evaluate(torch.randn(4, 4))
        step.backward(torch.randn(4, 4))
    assert seen == [torch.bfloat16] * 4
    assert model.weight.grad.dtype == torch.float32


def product_of_means(limits):
    def total(model, x):
        return {"rows": len(x), "outputs": model(x).tanh().sum(0), "positive": (x > 0).sum(0)}

    def loss(model, sums):
        return (sums["outputs"] * sums["positive"]).square().sum() / sums["rows"] ** 4 + model.bias.sum()

    for seed in range(4):
        model, x = nn.Linear(3, 3).double(), torch.randn(7, 3).double()
        value, expected = toys.reference(model, lambda model, x=x: loss(model, total(model, x)))
        step = wb.Step(model, wb.Summed(total, loss, lambda sums: sums["rows"]), **limits)
        assert step.backward(toys.my_share(random.Random(seed), x)).loss == pytest.approx(value, rel=1e-12)
        toys.assert_same(toys.gradients(model), expected)


@pytest.mark.parametrize(("world", "memory"), [(1, None), (1, 1), (3, 1)])
def test_a_function_of_sums_is_exact(world, memory):
    ranks.run(world, product_of_means, {"micro_rows": 2, "memory": memory})
