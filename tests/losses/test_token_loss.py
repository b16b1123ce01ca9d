"""Losses on log-probabilities, against each row alone."""

import random

import pytest
import ranks
import torch
import torch.nn.functional as F
from distributed import engines
from distributed.test_losses import ROOMY, layers, mine
from language_models import adapt, build, collate, distinct, error, notices, outcome, take_gradients, tree

import wholebatch as wb
from wholebatch.losses import logprobs, token_loss

ROUNDING = 3e-5


def examples(seed, rows=12):
    """With a number for each row and for each token. Pairs need not begin alike."""
    generator = random.Random(seed)
    found = tree(seed, rows)
    generator.shuffle(found)
    return [row | {"gain": generator.random(), "old": [generator.random() for _ in row["labels"]]} for row in found]


def columns(rows):
    old = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["old"]) for row in rows], batch_first=True)
    return collate(rows) | {"gain": torch.tensor([row["gain"] for row in rows]), "old": old}


def each_alone(model, rows, temperature=1.0):
    found = []
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1] / temperature
        found.append(F.pad(-F.cross_entropy(logits, torch.tensor(row["labels"])[1:], reduction="none"), (1, 0)))
    return torch.nn.utils.rnn.pad_sequence(found, batch_first=True)


def total(found, rows):
    chosen, rejected = (found.sum(1) * rows["gain"]).view(-1, 2).T
    return {"pairs": -F.logsigmoid(0.1 * (chosen - rejected)).sum(), "tokens": (found * rows["old"]).square().sum()}


def count(rows):
    return {"pairs": len(rows["labels"]) / 2, "tokens": (rows["labels"][:, 1:] != -100).sum()}


def plain(model, rows, temperature=1.0):
    sums, counts = total(each_alone(model, rows, temperature), batch := columns(rows)), count(batch)
    return sums["pairs"] / counts["pairs"] + 0.01 * sums["tokens"] / counts["tokens"]


def pairs(**options):
    return token_loss(total, count, group_size=2, weights={"tokens": 0.01}, **options)


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text", "mixtral", "bloom"])
@pytest.mark.parametrize(("tokens", "memory"), [(9, None), (30, 1), (None, None)])
def test_groups_reach_the_loss_together_wherever_their_tokens_ran(name, tokens, memory):
    model = build(name)
    step = wb.Step(model, pairs(), micro_tokens=tokens, memory=memory)
    for seed, form in enumerate([columns, lambda rows: wb.Rows(rows, columns)]):
        with notices():
            got = step.backward(form(rows := examples(seed))).loss, take_gradients(model)
        assert error(got, outcome(model, plain(model, rows))) < ROUNDING


@pytest.mark.parametrize("fast", [True, False])
def test_temperature_and_statistics(fast):
    model, rows, seen = adapt(build("llama")), examples(2), []

    def recording(found, rows):
        seen.append(torch.stack([rows[name].sum() for name in ("entropy", "mean_logit", "is_top")]))
        return total(found, rows)

    options = {"group_size": 2, "weights": {"tokens": 0.01}, "temperature": 0.7, "statistics": True, "fast": fast}
    step = wb.Step(model, token_loss(recording, count, **options), micro_tokens=25)
    got = step.backward(batch := columns(rows)).loss, take_gradients(model)
    assert error(got, outcome(model, plain(model, rows, 0.7))) < ROUNDING
    labels = batch["labels"][:, 1:]
    logits = model(input_ids=batch["input_ids"]).logits[:, :-1][labels != -100] / 0.7
    top = logits.argmax(1) == labels[labels != -100]
    expected = [torch.distributions.Categorical(logits=logits).entropy().sum(), logits.mean(1).sum(), top.sum()]
    assert sum(seen).tolist() == pytest.approx([x.item() for x in expected], rel=1e-4)
    assert step.check(batch).ok


@pytest.mark.parametrize("tokens", [7, 1000])
def test_map_gives_rows_in_their_order_and_runs_each_token_once(tokens):
    model, rows = build("llama"), examples(3)
    step = wb.Step(model, wb.losses.causal_lm(), micro_tokens=tokens)
    expected = each_alone(model, rows)
    window = next(wb.windows([columns(rows[:5]), columns(rows[5:])], 2))
    for batch in (columns(rows), wb.Rows(rows, columns), window):
        torch.testing.assert_close(step.map(logprobs, batch), expected)
    assert step.timer.counts["padded_tokens"] == 3 * distinct(rows)
    torch.testing.assert_close(logprobs(model, columns(rows)), expected)
    torch.testing.assert_close(step.map(logprobs.at(2.0), columns(rows)), each_alone(model, rows, 2.0))


def test_documents_in_one_row_keep_their_places():
    model, rows = build("llama"), examples(4, rows=4)
    flat = {key: torch.tensor([[x for row in rows for x in row[key]]]) for key in ("input_ids", "labels")}
    flat["position_ids"] = torch.cat([torch.arange(len(row["labels"])) for row in rows])[None]
    expected = each_alone(model, rows)[collate(rows)["attention_mask"].bool()][None]
    torch.testing.assert_close(wb.Step(model, pairs(), micro_tokens=10).map(logprobs, flat), expected)
    torch.testing.assert_close(logprobs(model, flat), expected)


def ranking(model, batch):
    return (batch["first"].sum(1) - batch["second"].sum(1)).logsumexp(0)


@pytest.mark.parametrize("memory", [None, 1])
def test_as_an_encoder_of_a_coupled_loss(memory):
    model, first, second = build("llama"), examples(5), examples(6)
    step = wb.Step(model, wb.Coupled({"first": logprobs, "second": logprobs}, ranking), micro_tokens=20, memory=memory)
    got = step.backward({"first": collate(first), "second": wb.Rows(second, collate)}).loss, take_gradients(model)
    expected = ranking(model, {"first": each_alone(model, first), "second": each_alone(model, second)})
    assert error(got, outcome(model, expected)) < ROUNDING and step.optimizations["share"] == "on"


def test_a_batch_without_labels_is_refused():
    with pytest.raises(TypeError, match="need 'labels'"):
        wb.Step(build("llama"), pairs()).map(logprobs, {"input_ids": torch.ones(2, 3, dtype=torch.long)})


@pytest.mark.parametrize(
    "other", [lambda ids: ids[:, 1:], lambda ids: torch.rand(ids.shape)], ids=["narrow", "features"]
)
def test_a_column_that_is_not_padded_on_the_left_with_the_labels_is_refused(other):
    def shifted(rows):
        batch = collate(rows, left=True)
        return batch | {"old": other(batch["input_ids"])}

    with pytest.raises(ValueError, match="not padded as the labels"):
        wb.Step(build("llama"), pairs()).backward(wb.Rows(examples(1), shifted))


@pytest.mark.parametrize("loss", [wb.losses.dpo, wb.losses.kto, wb.losses.grpo])
def test_a_column_that_would_broadcast_is_refused(loss):
    batch = collate(examples(1)) | dict.fromkeys(["desirable", "baseline"], torch.ones(12))
    with pytest.raises(ValueError, match=r"each row, but got the shape \[12, 1\]"):
        wb.Step(build("llama"), loss()).backward(batch | dict.fromkeys(["reference", "advantage"], torch.ones(12, 1)))


def test_three_processes():
    model, rows = build("llama"), examples(7)
    expected = outcome(model, plain(model, rows))

    def run():
        [share] = wb.Batches(rows, len(rows), columns, group_size=2)
        return wb.Step(model, pairs(), micro_tokens=16).backward(share).loss, take_gradients(model)

    assert all(error(got, expected) < ROUNDING for got in ranks.run(3, run))


def sharded(engine):
    rows = examples(8, rows=8)
    held = engines.under(
        engine, build("llama"), units=layers, **({"zero_optimization": ROOMY} if engine != "fsdp" else {})
    )
    shares = [wb.Rows(mine(rows, first).examples, columns) for first in (0, 6)]
    step = engines.assert_exact(
        held, pairs(), [(x, lambda model: plain(model, rows)) for x in shares], 1e-4, micro_tokens=24
    )
    engines.truth(held, lambda model: plain(model, rows))
    expected = each_alone(held.twin, shares[1].examples).float()
    torch.testing.assert_close(step.map(logprobs, shares[1]), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_sharded(engine):
    engines.run(engine, sharded)
