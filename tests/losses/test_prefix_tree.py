"""`causal_lm()` on rows that begin alike or are longer than a pass, against each row alone."""

import random

import pytest
import ranks
import torch
from language_models import (
    adapt,
    build,
    collate,
    distinct,
    error,
    notices,
    outcome,
    per_row_loss,
    shapes,
    stepped,
    take_gradients,
    tree,
)

import wholebatch as wb
from wholebatch.batching.memory import graph_bytes
from wholebatch.batching.plan import Limits
from wholebatch.fast import masks
from wholebatch.fast.cpu import blocks, subtrees
from wholebatch.schedule import Tape

ROUNDING = 3e-5
MODELS = ["llama", "mistral", "gemma2", "gemma3_text", "gpt2", "gpt_oss", "llama4_text", "lfm2", "qwen3_5_text"]


def each_alone(model, rows):
    return outcome(model, per_row_loss(model, rows))


def trees_match(model, seeds, share=lambda rows: wb.Rows(rows, collate), reference=each_alone):
    """One step object serves all seeds, with other limits each time. Every other seed keeps no graph."""
    step = wb.Step(model, wb.losses.causal_lm())
    with shapes(model) as passes:
        step.evaluate(share(tree(0)))
        for seed in seeds:
            rows, tokens = tree(seed), random.Random(seed).choice([5, 11, 24, 50])
            expected = reference(model, rows)
            step._budget.given, step._budget._memory = Limits(tokens=tokens), 1 if seed % 2 else None
            passes.clear()
            assert error((step.backward(share(rows)).loss, take_gradients(model)), expected) < ROUNDING, seed
            assert step.optimizations["share"] == "on" and all(size <= tokens for _, size in passes)


@pytest.mark.parametrize("name", MODELS)
def test_random_trees(name):
    trees_match(build(name), range(4))


def test_llama_4_scales_queries_by_column_whatever_the_positions():
    model, batch = build("llama4_text"), collate(tree(0))
    batch["position_ids"] = torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"]) + 7
    expected = outcome(model, model(**batch).loss)
    assert error(stepped(model, batch, micro_tokens=50), expected) < ROUNDING


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "llama4_text"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_as_rows_of_thousands_of_tokens_attend(monkeypatch, name, implementation):
    monkeypatch.setattr(blocks, "LONGEST", 0)
    monkeypatch.setattr(masks, "_TILE", 4)
    trees_match(build(name, attn_implementation="eager" if name == "gemma2" else implementation), range(4, 7))


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_lora_under_checkpointing(monkeypatch, name):
    monkeypatch.setattr(blocks, "LONGEST", 20)
    monkeypatch.setattr(masks, "_TILE", 20)
    model = adapt(build(name))
    model.gradient_checkpointing_enable()
    trees_match(model, range(7, 10), collate)


def test_tiles_of_long_rows_as_matrix_products(monkeypatch):
    monkeypatch.setattr(blocks, "LONGEST", 0)
    for name, value in {"_STRETCH": 5, "_QUERIES": 7, "_KEYS": 3, "_LEAST": 4, "is_faster": lambda: True}.items():
        monkeypatch.setattr(subtrees, name, value)
    trees_match(build("llama"), range(4))


def test_the_balance_loss_counts_a_shared_token_for_each_row():
    trees_match(build("mixtral"), range(4), reference=lambda model, rows: outcome(model, model(**collate(rows)).loss))


def test_the_batches_of_a_window_are_one_tree():
    model, rows = build("llama"), tree(3)
    step = wb.Step(model, wb.losses.causal_lm())
    loss = step.backward(next(wb.windows((collate([row]) for row in rows), len(rows)))).loss
    assert error((loss, take_gradients(model)), each_alone(model, rows)) < ROUNDING
    assert step.timer.counts["padded_tokens"] == distinct(rows) < step.timer.counts["tokens"] / 1.5


@pytest.mark.parametrize("world", [2, 3])
def test_several_processes(world):
    models = [build(name) for name in MODELS]

    def run():
        for seed, model in enumerate(models):
            trees_match(model, [seed, seed + 11], lambda rows: next(iter(wb.Batches(rows, len(rows), collate))))

    ranks.run(world, run)


@pytest.mark.parametrize("tokens", [7, 30, 100])
def test_each_distinct_token_runs_once(tokens):
    model, rows = build("llama"), tree(5, rows=30)
    step = wb.Step(model, wb.losses.causal_lm(), micro_tokens=tokens)
    with shapes(model) as passes:
        step.evaluate(collate(rows))
        passes.clear()
        step.backward(collate(rows))
    assert distinct(rows) <= sum(size for _, size in passes) <= 1.05 * distinct(rows)


@pytest.mark.parametrize("options", [{"group_size": 2}, {"collate": lambda rows: collate(rows, left=True)}])
def test_rows_in_groups_or_padded_on_the_left_are_one_tree(options):
    model, rows = build("llama"), [row | {"labels": row["input_ids"]} for row in tree(3)]
    step = wb.Step(model, wb.losses.causal_lm(), micro_tokens=20)
    loss = step.backward(wb.Rows(rows, **{"collate": collate} | options)).loss
    assert error((loss, take_gradients(model)), each_alone(model, rows)) < ROUNDING
    assert step.timer.counts["padded_tokens"] == distinct(rows)


def test_a_first_call_in_inference_mode_loses_no_fast_path():
    step = wb.Step(build("llama"), wb.losses.causal_lm())
    with torch.inference_mode():
        step.evaluate(collate(tree(3)))
    assert step.optimizations["head"] == step.optimizations["share"] == "on"


def test_a_model_that_attends_twice_runs_its_rows_whole_and_says_so():
    model, rows = build("diffllama"), tree(3)
    with notices() as said:
        got = stepped(model, collate(rows), micro_tokens=20)
    assert error(got, each_alone(model, rows)) < ROUNDING and "runs every row whole" in said[0]


def test_equal_ids_at_other_positions_are_not_shared():
    model, batch = build("gpt2"), collate(tree(2), left=True)
    batch["labels"][batch["attention_mask"].cumsum(1) < 2] = -100
    assert error(stepped(model, batch, micro_tokens=16), outcome(model, model(**batch).loss)) < ROUNDING


@pytest.mark.parametrize(("name", "implementation"), [("llama", "sdpa"), ("gemma2", "eager")])
def test_a_graph_does_not_grow_with_what_its_pass_reads(monkeypatch, name, implementation):
    monkeypatch.setattr(blocks, "LONGEST", 0)
    monkeypatch.setattr(masks, "_TILE", 16)
    model, sizes, call = build(name, attn_implementation=implementation), [], Tape._call

    def measured(*args):
        with graph_bytes(model) as saved:
            result = call(*args)
        sizes.append(sum(saved.values()))
        return result

    monkeypatch.setattr(Tape, "_call", measured)
    wb.Step(model, wb.losses.causal_lm(), micro_tokens=64).backward({"input_ids": torch.randint(3, 64, (1, 640))})
    assert len(sizes) == 10 and sizes[8] < 1.1 * sizes[1]


def test_a_row_that_runs_out_of_memory_is_cut():
    model, rows = build("llama"), [{"input_ids": [5, 6, 7] * 13, "labels": [5, 6, 7] * 13}]
    expected, step = each_alone(model, rows), wb.Step(model, wb.losses.causal_lm())

    def at_most_16(*args, own=Tape._call):
        if args[1].micro.tokens > 16:
            args[0]._budget._running = args[1].micro
            raise torch.OutOfMemoryError
        return own(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tape, "_call", at_most_16)
        loss = step.backward(collate(rows)).loss
    assert error((loss, take_gradients(model)), expected) < ROUNDING


def test_shared_dropout_keeps_the_expected_gradient():
    model, rows = adapt(build("llama"), ["v_proj"], lora_dropout=0.2), tree(1, rows=5, longest=12)

    def mean(fast, seed):
        torch.manual_seed(seed)
        step = wb.Step(model, wb.losses.causal_lm(fast=fast), micro_tokens=10 if fast else None)
        for _ in range(100):
            step.backward(collate(rows))
        return torch.cat([x.flatten() for x in take_gradients(model).values()]), step.timer.counts["padded_tokens"]

    (shared, tokens), (plain, _), (again, _) = mean(True, 0), mean(False, 1), mean(False, 2)
    assert (
        tokens == 100 * distinct(rows) and (shared - plain).norm() < 2.5 * (again - plain).norm() < 0.5 * plain.norm()
    )


def test_a_replay_draws_the_same_dropout():
    model, batch, found = build("gpt2", attn_pdrop=0.3, resid_pdrop=0.3), collate(tree(4)), []
    for memory in (None, 1):
        torch.manual_seed(0)
        found.append(stepped(model, batch, micro_tokens=12, memory=memory))
    assert error(*found) < ROUNDING


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [("opt", {"layerdrop": 0.1}, "skips layers"), ("mixtral", {"attention_dropout": 0.1}, "ties rows")],
)
def test_noise_that_cannot_be_shared_says_what_it_costs(name, changes, cause):
    step = wb.Step(build(name, **changes), wb.losses.causal_lm())
    with notices() as said:
        step.backward(collate(tree(3)))
    assert any(cause in text for text in said) and step.timer.counts["padded_tokens"] == step.timer.counts["tokens"]
