"""What models and callbacks do beyond the table's, under FSDP2 and one ZeRO stage of each kind."""

import random
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import toys
from distributed import engines
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb

ENGINES = ["fsdp", "zero1", "zero2", "zero3"]
CASES = []


def case(function):
    CASES.append(function)
    return function


def draws(make, count=2, seed=0):
    generator = random.Random(seed)
    return [make(generator) for _ in range(count)]


def by_rank(loss, *shares):
    """Twice a batch of which rank r has `shares[r]`, with its plain loss."""
    batch = toys.collate([row for share in shares for row in share])
    return [(wb.Rows(shares[toys.place()[0]], toys.collate), partial(loss, batch=batch)) for _ in range(2)]


def rows(count, seed, label=None):
    made = toys.examples(random.Random(seed), count)
    return [row | {"labels": [label or 1] * len(row["labels"])} for row in made]


def mean_of(total):
    return lambda model, batch: total(model, batch) / toys.tagging_count(batch)


def summed(logits, micro):
    return F.cross_entropy(logits.flatten(0, 1), micro["labels"].flatten(), reduction="sum")


@case
def random_shares_forms_and_limits(engine):
    engines.assert_exact(engines.under(engine, toys.Tagger()), toys.tagging(), draws(toys.mean_case, 4))
    held = engines.under(engine, toys.Towers())
    engines.assert_exact(held, toys.matching(), draws(toys.coupled_case, 4), micro_tokens=30, memory=1)


@case
def a_temperature_that_fsdp_ignores(engine):
    model = toys.Towers()
    model.scale = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))
    held = engines.under(engine, model, ignored=["scale"])
    engines.assert_exact(held, toys.matching(), draws(toys.coupled_case), micro_rows=2)


@case
def callbacks_that_go_round_forward(engine):
    def total(model, micro):
        # The root's weights are read before, between and after two calls of the root.
        first = F.embedding(micro["input_ids"], model.embed.weight)
        logits = model(micro) + model.mix(first) @ model.head.weight.T + model.pooled(micro)[:, None]
        return summed(logits * model.head.bias.exp(), micro)

    held = engines.under(engine, toys.Tagger(), **({"reshard_after_forward": True} if engine == "fsdp" else {}))
    engines.assert_exact(held, wb.Mean(total, toys.tagging_count), by_rank(mean_of(total), rows(5, 0), rows(1, 1)))


def towers(engine, frozen):
    model = nn.ModuleDict({"query": toys.Tagger(), "doc": toys.Tagger(), "own": nn.ParameterDict()})
    model["own"]["scale"] = torch.tensor([0.7], dtype=torch.float64)
    for name in frozen:
        model[name].requires_grad_(False)

    def encode(side, model, micro):
        return model[side].pooled(micro) * model[side].head.bias.exp()

    def loss(model, batch):
        return F.cross_entropy(model["own"]["scale"] * batch["query"] @ batch["doc"].T, torch.arange(5))

    def plain(model):
        return loss(model, {side: encode(side, model, toys.collate(made)) for side, made in streams.items()})

    streams = {"query": rows(5, 0), "doc": rows(5, 1)}
    cuts = [{"query": slice(1), "doc": slice(0)}, {"query": slice(1, 5), "doc": slice(5)}][toys.place()[0]]
    batch = {side: wb.Rows(made[cuts[side]], toys.collate) for side, made in streams.items()}
    held = engines.under(engine, model, units=lambda model: [*engines.blocks(model), model["query"], model["doc"]])
    objective = wb.Coupled({side: partial(encode, side) for side in streams}, loss)
    engines.assert_exact(held, objective, [(dict(batch), plain) for _ in range(2)], micro_rows=2)


@case
def a_dict_of_towers(engine):
    towers(engine, [])


@case
def a_frozen_tower(engine):
    towers(engine, ["doc"])


@case
def only_the_temperature_learns(engine):
    towers(engine, ["query", "doc"])


class Choosy(nn.Module):
    """Rows with the label 2 use parameters that others do not."""

    def __init__(self):
        super().__init__()
        self.extra = nn.Parameter(torch.randn(6, 6, dtype=torch.float64))
        self.always = nn.Parameter(torch.randn(6, dtype=torch.float64))
        self.never = nn.Parameter(torch.randn(6, dtype=torch.float64))

    def forward(self, states, chosen):
        states = states * self.always
        return states + chosen[:, None, None] * (states @ self.extra) if chosen.any() else states


@case
def parameters_that_one_rank_uses(engine):
    def total(model, micro):
        chosen = micro["labels"][:, 0] == 2
        states = model.choosy(model.mix(model.embed(micro["input_ids"])), chosen)
        logits = model.head(states)
        return summed(logits + chosen[:, None, None] * model.offset if chosen.any() else logits, micro)

    model = toys.Tagger()
    model.choosy, model.offset = Choosy(), nn.Parameter(torch.randn(3, dtype=torch.float64))
    held = engines.under(engine, model, units=lambda model: [model.mix, model.choosy])
    cases = by_rank(mean_of(total), rows(4, 0), rows(1, 1, label=2) + rows(2, 2))
    engines.assert_exact(held, wb.Mean(total, toys.tagging_count), cases, micro_rows=2)


def two_heads(engine, rare):
    """The second head has targets on one rank only."""

    def count(micro):
        return {"all": toys.tagging_count(micro), "rare": (micro["labels"] == 2).sum()}

    def total(model, micro):
        states = model.mix(model.embed(micro["input_ids"]))
        wanted = micro["labels"] == 2
        return {"all": summed(model.head(states), micro), "rare": rare(model.second(states)[..., 0], wanted)}

    def plain(model, batch):
        return sum(term / count(batch)[name] for name, term in total(model, batch).items())

    model = toys.Tagger()
    model.second = nn.Sequential(nn.Linear(6, 2), nn.Tanh()).double()
    cases = by_rank(plain, rows(4, 0), rows(1, 1, label=2))
    engines.assert_exact(engines.under(engine, model), wb.Mean(total, count), cases, micro_rows=2)


@case
def a_term_that_is_nan_without_targets(engine):
    two_heads(engine, lambda values, wanted: (values * wanted).sum() / wanted.sum() * wanted.sum())


@case
def a_term_that_is_a_constant_without_targets(engine):
    two_heads(engine, lambda values, wanted: values[wanted].sum() if wanted.any() else 0.0)


@case
def a_rank_whose_whole_loss_is_nan(engine):
    def total(model, micro):
        return F.cross_entropy(model(micro).flatten(0, 1), micro["labels"].flatten()) * toys.tagging_count(micro)

    cases = by_rank(mean_of(total), rows(3, 0, label=-100), rows(1, 1))
    engines.assert_exact(engines.under(engine, toys.Tagger()), wb.Mean(total, toys.tagging_count), cases, micro_rows=1)


@case
def a_step_without_targets_changes_nothing(engine):
    held = engines.under(engine, toys.Tagger(), **({} if engine == "fsdp" else {"decay": 0.1}))
    step = wb.Step(held.model, toys.tagging())
    step.backward(toys.collate(rows(2, 0)))
    held.update()
    for share in (rows(2, 0, label=-100), []):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step.backward(wb.Rows(share, toys.collate))
        assert any("Nothing in this global batch counts" in str(warning.message) for warning in caught)
        assert all(grad is None or not grad.any() for grad in held.update().values())


def accumulating(engine, tolerance=None, **options):
    held = engines.under(engine, toys.Towers(), **options)
    step = wb.Step(held.model, toys.matching(), micro_rows=5)
    for seed in range(2):
        (first, one), (second, two) = draws(toys.coupled_case, 2, seed)
        _, expected = engines.truth(held, lambda model, one=one, two=two: one(model) + two(model))
        step.backward(first)
        step.evaluate(second)
        step.backward(second)
        step.backward({})
        engines.assert_close(held.update(), expected, tolerance or held.tolerance)


case(accumulating)


@case
def tied_weights(engine):
    def build():
        model = toys.Tagger()
        model.head = nn.Linear(6, toys.VOCABULARY).double()
        model.head.weight = model.embed.weight
        return model

    for units in (engines.blocks, lambda model: [model.mix, [model.embed, model.head]]):
        held = engines.under(engine, build(), units=units)
        engines.assert_exact(held, toys.tagging(), draws(toys.mean_case), micro_rows=2)


@case
def gradient_checkpointing(engine):
    for reentrant in (False, True):

        def total(model, micro, reentrant=reentrant):
            states = checkpoint(model.mix, model.embed(micro["input_ids"]), use_reentrant=reentrant)
            return summed(model.head(states), micro)

        cases = by_rank(mean_of(total), rows(5, 0), rows(1, 1))
        held = engines.under(engine, toys.Tagger())
        engines.assert_exact(held, wb.Mean(total, toys.tagging_count), cases, micro_rows=2)


@case
def check_finds_a_mean_and_leaves_no_trace(engine):
    held = engines.under(engine, toys.Towers())
    step = wb.Step(held.model, toys.matching(), micro_rows=2)
    batch = {side: toys.collate(rows(3, seed + toys.place()[0])) for seed, side in enumerate(["query", "doc"])}
    batch["target"] = torch.arange(3)
    assert step.check(batch).ok
    earlier, plain = draws(toys.coupled_case)[0]
    _, expected = engines.truth(held, plain)
    step.backward(earlier)
    report = step.check(batch)
    assert report.ok and report.error < held.tolerance

    def mean(model, micro):
        return summed(model.query(micro), micro) / toys.tagging_count(micro)

    report = wb.Step(held.model, wb.Mean(mean, toys.tagging_count), micro_rows=1).check(batch["query"])
    assert not report.ok and "return a mean" in str(report)
    engines.assert_close(held.update(), expected, held.tolerance)


@case
def an_error_on_every_rank_leaves_the_step_usable(engine):
    def total(model, micro):
        value = toys.tagging_total(model, micro)
        if broken:
            raise KeyError("broken")
        return value

    held, broken = engines.under(engine, toys.Tagger()), True
    with pytest.raises(KeyError):
        wb.Step(held.model, wb.Mean(total, toys.tagging_count)).backward(toys.collate(rows(2, 0)))
    broken = False
    engines.assert_exact(held, wb.Mean(total, toys.tagging_count), draws(toys.mean_case))


@case
def mapping_between_steps(engine):
    held, mine = engines.under(engine, toys.Towers()), rows(5 * toys.place()[0], 3)
    step = engines.assert_exact(held, toys.matching(), draws(toys.coupled_case, 1), micro_rows=2)
    found = step.map(lambda model, micro: model("doc", micro), wb.Rows(mine, toys.collate))
    engines.truth(held, lambda model: model.scale.sum())
    torch.testing.assert_close(found.double(), held.twin("doc", toys.collate(mine)), atol=held.tolerance, rtol=0)
    engines.assert_exact(held, toys.matching(), draws(toys.coupled_case, 1))


@case
def an_encoder_that_returns_its_scale(engine):
    def encode(model, micro):
        return model("query", micro), model("doc", micro), model.scale[0].exp()

    def loss(model, batch):
        queries, docs, scale = batch["pair"]
        return F.cross_entropy(scale * queries @ docs.T, torch.arange(len(docs)))

    cases = by_rank(lambda model, batch: loss(model, {"pair": encode(model, batch)}), rows(1, 0), rows(5, 1))
    cases = [({"pair": share}, plain) for share, plain in cases]
    engines.assert_exact(engines.under(engine, toys.Towers()), wb.Coupled({"pair": encode}, loss), cases, micro_rows=2)


@case
def the_engines_own_doings_do_not_bind_again(engine):
    class Counted(wb.Objective):
        def bind(self, context):
            binds.append(context.run(toys.tagging_total, context.sample("")))
            return toys.tagging()

    binds = []
    engines.assert_exact(engines.under(engine, toys.Tagger()), Counted(), draws(toys.mean_case, 4))
    assert len(binds) == 1


@pytest.mark.parametrize("engine", ENGINES)
def test_cases(engine):
    engines.run_each(engine, CASES)


@pytest.mark.parametrize("engine", ["zero0", "zero1-offload", "zero2-offload", "zero3-offload"])
def test_gradients_add_to_earlier_ones(engine):
    engines.run(engine, accumulating)
