"""Losses in which rows see each other."""

import itertools
import math
import random

import numpy as np
import pytest
import ranks
import torch
import torch.nn.functional as F
import toys
from torch import nn

import wholebatch as wb

REPLAY = {"micro_rows": 2, "memory": 1}


def in_batch(model, batch):
    scores = batch["a"] @ batch["b"].T
    return F.cross_entropy(scores, torch.arange(len(scores)))


def pairs(encode=lambda model, x: model(x)):
    return wb.Coupled({"a": encode, "b": encode}, in_batch)


def plain_pairs(batch):
    return lambda model: in_batch(model, {name: model(x) for name, x in batch.items()})


def random_pairs(rows=6):
    return {name: torch.randn(rows, 3, dtype=torch.float64) for name in "ab"}


def test_every_row_of_the_batch_is_a_negative():
    result = wb.Step(nn.Linear(3, 2), pairs(), micro_rows=2).backward({"a": torch.ones(4, 3), "b": torch.ones(4, 3)})
    assert result.loss == pytest.approx(math.log(4))


@pytest.mark.parametrize(("memory", "calls"), [(None, 6), (1, 12)])
def test_graphs_that_fit_are_kept_and_the_others_replayed(memory, calls):
    model, batch, seen = nn.Linear(3, 2).double(), random_pairs(), []
    _, expected = toys.reference(model, plain_pairs(batch))
    wb.Step(model, pairs(lambda model, x: seen.append(x) or model(x)), micro_rows=2, memory=memory).backward(batch)
    assert len(seen) == calls
    toys.assert_same(toys.gradients(model), expected)


def test_a_replay_repeats_dropout_on_raw_text_and_the_generator_moves_on():
    model = nn.Sequential(nn.Linear(1, 16), nn.Dropout(0.5)).double()
    batch = {"a": ["x", "yy", "zzz", "w"], "b": ["four", "a", "bb", "ccc"]}

    def encode(model, texts):
        return model(torch.tensor([[len(text) / 4] for text in texts], dtype=torch.float64))

    def plain(model):
        return in_batch(model, {k: torch.cat([encode(model, v[:2]), encode(model, v[2:])]) for k, v in batch.items()})

    torch.manual_seed(1)
    _, expected = toys.reference(model, plain)
    after = torch.get_rng_state()
    torch.manual_seed(1)
    wb.Step(model, pairs(encode), **REPLAY).backward(batch)
    toys.assert_same(toys.gradients(model), expected)
    assert torch.equal(torch.get_rng_state(), after)


def drifting():
    model, calls = nn.Linear(3, 2).double(), itertools.count(1)
    step = wb.Step(model, pairs(lambda model, x: model(x) * next(calls) ** toys.place()[0]), **REPLAY)
    with pytest.raises(RuntimeError, match=r"replay of stream 'a' differs"):
        step.backward(random_pairs())
    return model.weight.grad


def test_a_replay_that_differs_on_one_rank_is_refused_on_all():
    assert ranks.run(2, drifting) == [None, None]


def test_both_passes_inside_one_autocast_block():
    model, batch = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 8)), {k: v.float() for k, v in random_pairs().items()}
    with torch.autocast("cpu", torch.bfloat16):
        _, expected = toys.reference(model, plain_pairs(batch))
        wb.Step(model, pairs(), **REPLAY).backward(batch)
    toys.assert_same(toys.gradients(model), expected, tolerance=0.05)


def test_a_scaler_scales_encoders_and_temperature_once():
    model, (batch, plain) = toys.Towers(), toys.coupled_case(random.Random(5))
    _, expected = toys.reference(model, lambda model: 256 * plain(model))
    wb.Step(model, toys.matching(), scaler=torch.amp.GradScaler("cpu", init_scale=256), **REPLAY).backward(batch)
    toys.assert_same(toys.gradients(model), expected)


def test_a_model_that_edits_its_input_harms_neither_replay_nor_caller():
    def encode(model, micro):
        micro["x"] = micro["x"].mul_(2) + 1
        return model(micro.pop("x"))

    model, plain = nn.Linear(3, 2).double(), random_pairs(2)
    batch = {name: {"x": x.clone()} for name, x in plain.items()}
    _, expected = toys.reference(model, plain_pairs({name: 2 * x + 1 for name, x in plain.items()}))
    wb.Step(model, pairs(encode), **REPLAY).backward(batch)
    toys.assert_same(toys.gradients(model), expected)
    assert all(torch.equal(batch[name]["x"], plain[name]) for name in plain)


def late_interaction():
    def encode(model, micro):
        return {"tokens": model(micro) * micro["attention_mask"][..., None], "sizes": (micro["attention_mask"].sum(1),)}

    def loss(model, batch):
        assert batch["names"] == [str(row) for row in range(7)] and batch["factor"] == 0.5
        scores = torch.einsum("qid,pjd->qpij", batch["a"]["tokens"], batch["b"]["tokens"]).square().sum((2, 3))
        return F.cross_entropy(scores / batch["a"]["sizes"][0][:, None] * batch["factor"], torch.arange(7))

    for seed in range(8):
        generator, model = random.Random(seed), toys.Tagger()
        rows = {name: toys.examples(generator, 7) for name in "ab"}
        plain = {"names": [str(row) for row in range(7)], "factor": 0.5}
        step = wb.Step(model, wb.Coupled({"a": encode, "b": encode}, loss), **toys.any_limits(generator))
        whole = {name: encode(model, toys.collate(rows[name])) for name in rows} | plain
        expected = dict(
            zip(toys.gradients(model), torch.autograd.grad(loss(model, whole), model.parameters()), strict=True)
        )
        batch = {name: wb.Rows(toys.my_share(generator, rows[name]), toys.collate) for name in rows}
        step.backward(batch | plain | {"names": toys.my_share(generator, plain["names"])})
        toys.assert_same(toys.gradients(model), expected)


@pytest.mark.parametrize("world", [1, 3])
def test_nested_representations_of_varying_width_and_plain_streams(world):
    assert ranks.run(world, late_interaction) == [None] * world


def one_share_of_streams():
    def collate(rows):
        queries, docs = [row["query"] for row in rows], [doc for row in rows for doc in row["docs"]]
        sizes = torch.tensor([len(row["docs"]) for row in rows], dtype=torch.long)
        return {"query": toys.collate(queries), "doc": toys.collate(docs), "sizes": sizes}

    def loss(model, batch):
        return toys.matching_loss(model, {**batch, "target": batch["sizes"].cumsum(0) - batch["sizes"]})

    for seed in range(24):
        generator, model = random.Random(seed), toys.Towers()
        rows = [
            {"query": q, "docs": toys.examples(generator, generator.randint(1, 3))} for q in toys.examples(generator, 6)
        ]
        step = wb.Step(model, wb.Coupled(toys.matching().encoders, loss), **toys.any_limits(generator))
        whole = collate(rows)
        _, expected = toys.reference(
            model, lambda m, w=whole: loss(m, w | {side: m(side, w[side]) for side in ("query", "doc")})
        )
        step.backward(toys.any_form(generator, toys.my_share(generator, rows), collate))
        toys.assert_same(toys.gradients(model), expected)


@pytest.mark.parametrize("world", [1, 2])
def test_one_rows_or_window_that_collates_to_ragged_streams(world):
    assert ranks.run(world, one_share_of_streams) == [None] * world


def frozen(side):
    for limits in ({"micro_rows": 2}, REPLAY):
        model, calls = toys.Towers(), []
        getattr(model, side).requires_grad_(False)
        step = wb.Step(model, toys.matching(), **limits)
        batch, plain = toys.coupled_case(random.Random(7))
        _, expected = toys.reference(model, plain)
        getattr(model, side).embed.register_forward_hook(
            lambda _, inputs, __, calls=calls: calls.append(len(inputs[0]))
        )
        step.backward(batch)
        toys.assert_same(toys.gradients(model), expected)
        yield sum(calls)


@pytest.mark.parametrize("side", ["query", "doc"])
def test_a_frozen_tower_is_exact_and_not_replayed(side):
    for kept, replayed in ranks.run(2, lambda: list(frozen(side))):
        assert kept == replayed


def test_batch_norm_for_each_pass_gets_one_update_for_each_row():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()
    step = wb.Step(model, pairs(), batch_norm="per-pass", **REPLAY)
    step.backward(random_pairs())
    step.backward(random_pairs())
    assert model[1].num_batches_tracked == 12


def test_terms_are_weighted():
    def loss(model, batch):
        return {"main": in_batch(model, batch), "size": batch["a"].square().mean(), "accuracy": 0.5}

    model, batch = nn.Linear(3, 2).double(), random_pairs()
    value, expected = toys.reference(model, lambda m: plain_pairs(batch)(m) + 3 * m(batch["a"]).square().mean())
    objective = wb.Coupled(pairs().encoders, loss, weights={"size": 3, "accuracy": 0})
    result = wb.Step(model, objective, **REPLAY).backward(batch)
    assert (result.loss, result.terms["accuracy"]) == pytest.approx((value, 0.5))
    toys.assert_same(toys.gradients(model), expected)


@pytest.mark.parametrize(
    ("objective", "batch", "message"),
    [
        (pairs(), {"a": torch.ones(2, 3), "c": torch.ones(2, 3)}, "no stream 'b'"),
        (pairs(), torch.ones(2, 3), "takes a mapping"),
        (pairs(lambda model, x: model(x).mean(0)), {"a": torch.ones(4, 3), "b": torch.ones(4, 3)}, "2 rows for 4"),
    ],
)
def test_a_faulty_batch_or_encoder_is_named(objective, batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.Step(nn.Linear(3, 2), objective).backward(batch)


def with_its_scale(limits):
    """As CLIP models do, the encoder returns the temperature beside its rows."""

    def encode(model, micro):
        return model("query", micro), model("doc", micro), model.scale[0].exp()

    def loss(model, batch):
        queries, docs, scale = batch["pair"]
        return F.cross_entropy(scale * queries @ docs.T, torch.arange(len(docs)))

    for seed in range(6):
        generator, model = random.Random(seed), toys.Towers()
        rows = toys.examples(generator, 7)
        _, expected = toys.reference(model, lambda m, rows=rows: loss(m, {"pair": encode(m, toys.collate(rows))}))
        share = toys.any_form(generator, toys.my_share(generator, rows))
        wb.Step(model, wb.Coupled({"pair": encode}, loss), **limits).backward({"pair": share})
        toys.assert_same(toys.gradients(model), expected)


@pytest.mark.parametrize("limits", [{"micro_rows": 2}, REPLAY])
@pytest.mark.parametrize("world", [1, 3])
def test_a_scalar_that_an_encoder_returns_gets_its_gradient_once(world, limits):
    ranks.run(world, with_its_scale, limits)


def given_with_a_graph():
    (rank, world), model, batch = toys.place(), nn.Linear(3, 2).double(), random_pairs()
    given = torch.randn(6, 2, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(in_batch(model, {"a": model(batch["a"]), "b": given}), given)[0]
    mine = given.detach().chunk(world)[rank].requires_grad_()
    step = wb.Step(model, wb.Coupled({"a": lambda model, x: model(x)}, in_batch), micro_rows=2)
    step.backward({"a": batch["a"].chunk(world)[rank], "b": mine})
    torch.testing.assert_close(mine.grad, expected.chunk(world)[rank])


@pytest.mark.parametrize("world", [1, 2])
def test_a_stream_without_an_encoder_gets_its_whole_gradient(world):
    ranks.run(world, given_with_a_graph)


def array_of_texts():
    (rank, world), seen = toys.place(), []
    objective = wb.Coupled({"a": lambda model, x: model(x)}, lambda model, batch: seen.append(batch["names"]) or 0.0)
    names = np.array_split(np.array(["a", "bb", "ccc", "d"]), world)[rank]
    wb.Step(nn.Linear(3, 2), objective).evaluate({"a": torch.ones(len(names), 3), "names": names})
    return type(seen[0]), seen[0].tolist()


@pytest.mark.parametrize("world", [1, 2])
def test_an_array_of_texts_is_a_stream(world):
    assert ranks.run(world, array_of_texts) == [(np.ndarray, ["a", "bb", "ccc", "d"])] * world


def scalars_by_process():
    step = wb.Step(nn.Linear(3, 2).double(), pairs())
    with pytest.raises(ValueError, match="'rows' has one number for all its rows"):
        step.backward(random_pairs() | {"rows": 6 + toys.place()[0]})
    with pytest.raises(ValueError, match="'scale' needs a gradient"):
        step.backward(random_pairs() | {"scale": torch.ones((), requires_grad=True)})


def test_a_scalar_that_cannot_be_one_for_all_processes_is_refused():
    ranks.run(2, scalars_by_process)
