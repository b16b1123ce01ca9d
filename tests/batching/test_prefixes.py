"""Cutting rows that begin alike."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from language_models import build, collate, error, outcome, per_row_loss, shapes, stepped

import wholebatch as wb
from wholebatch.batching.plan import Limits
from wholebatch.batching.prefixes import Prefixes

LIMIT = st.one_of(st.just(math.inf), st.integers(1, 30))


@given(st.lists(st.lists(st.integers(0, 1), max_size=12), min_size=1, max_size=20), LIMIT, LIMIT)
def test_every_row_runs_once_within_the_limits(ids, rows, tokens):
    passes = Prefixes(ids).plan(Limits(rows, tokens))
    assert sorted(row for members, _ in passes for row in members) == list(range(len(ids)))
    for members, cost in passes:
        stored = {tuple(ids[row][:end]) for row in members for end in range(1, len(ids[row]) + 1)}
        assert len(stored) <= cost and len(members) <= rows and (cost <= tokens or len(members) == 1)


def chats():
    """Two system prompts of 24 tokens in turns, each with six endings."""
    generator = random.Random(0)
    systems = [generator.choices(range(3, 64), k=24) for _ in range(2)]
    rows = [systems[row % 2] + [3 + row] * (2 + row % 3) for row in range(12)]
    return [{"input_ids": row, "labels": row} for row in rows]


@pytest.mark.parametrize("form", [collate, lambda rows: wb.Rows(rows, collate)])
def test_rows_with_one_prompt_share_a_pass(form):
    model, rows = build("llama"), chats()
    with shapes(model) as passes:
        got = stepped(model, form(rows), micro_tokens=80)
    assert passes == [(1, 24 + 18)] * 2
    assert error(got, outcome(model, per_row_loss(model, rows))) < 3e-5


@pytest.mark.parametrize(("changes", "left"), [({"attention_dropout": 0.1}, False), ({}, True)])
def test_the_limit_holds_where_equal_ids_cannot_be_shared(changes, left):
    model, batch = build("llama", **changes), collate(chats(), left=left)
    batch["labels"][:, :5] = -100
    with shapes(model) as passes:
        stepped(model, batch, micro_tokens=60)
    assert len(passes) > 3 and max(rows * width for rows, width in passes) <= 60
