"""Passes that were planned before their step."""

import language_models as lm
import pytest

import wholebatch as wb

ROWS = lm.examples()


def add_dropout(model, step):
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.1


def halve_the_passes(model, step):
    step._budget._ceilings[""] = 30


@pytest.mark.parametrize("change", [None, add_dropout, halve_the_passes])
def test_they_are_used_unless_planning_again_would_give_others(change):
    model, calls = lm.build("llama").train(), []
    step = wb.Step(model, wb.losses.causal_lm(), micro_tokens=60)
    step.backward(wb.Rows(ROWS, lm.collate))
    lm.take_gradients(model)
    step.prepare(batch := wb.Rows(ROWS, lambda rows: calls.append(rows) or lm.collate(rows)))
    assert sum(map(len, calls)) >= len(ROWS)
    calls.clear()
    if change:
        change(model, step)
    got = step.backward(batch).loss, lm.take_gradients(model)
    assert bool(calls) == bool(change) and not step._batcher._drafts
    if change is not add_dropout:
        assert lm.error(got, lm.outcome(model, lm.per_row_loss(model, ROWS))) < 3e-5
