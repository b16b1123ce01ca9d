"""KTO and GRPO, against their formulas on each row alone."""

import runpy
from pathlib import Path

import pytest
import torch
from language_models import build, collate, error, outcome, take_gradients, tree
from losses.test_token_loss import ROUNDING, each_alone

import wholebatch as wb


@pytest.mark.parametrize("good", [3, 0])
def test_kto(good):
    model, rows = build("llama"), tree(0, 8)
    step, batch = wb.Step(model, wb.losses.kto(0.3, undesirable_weight=2.0), micro_tokens=20), collate(rows)
    reference = step.map(wb.losses.logprobs, batch).sum(1) + torch.linspace(-4, 4, 8)
    columns = {"desirable": torch.arange(8) < good, "reference": reference, "baseline": torch.full((8,), 0.7)}
    result, grads = step.backward(batch | columns), take_gradients(model)
    ratio = each_alone(model, rows).sum(1) - reference
    losses = [1 - (0.3 * (ratio[:good] - 0.7)).sigmoid(), 2 * (1 - (0.3 * (0.7 - ratio[good:])).sigmoid())]
    assert error((result.loss, grads), outcome(model, torch.cat(losses).mean())) < ROUNDING
    assert result.terms["undesirable"] == pytest.approx(0.3 * ratio[good:].mean().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("mean", "beta", "stale"), [("tokens", 0.0, False), ("tokens", 0.2, True), ("rows", 0.2, True)]
)
def test_grpo(mean, beta, stale):
    model, rows = build("llama"), tree(1, 8)
    rows[0]["labels"], rows[1]["labels"] = rows[0]["input_ids"], [-100] * len(rows[1]["labels"])
    step = wb.Step(model, wb.losses.grpo(beta, clip=(0.9, 1.3), mean=mean, temperature=0.8), micro_tokens=20)
    now = step.map(wb.losses.logprobs.at(0.8), batch := collate(rows))
    old, reference, advantage = now + stale * torch.randn_like(now) / 3, now + torch.rand_like(now), torch.randn(8)
    columns = {"advantage": advantage} | ({"old": old, "reference": reference} if stale else {})
    result, grads = step.backward(batch | columns), take_gradients(model)

    losses = []
    for row, found in enumerate(each_alone(model, rows, 0.8)):
        at = [place for place, label in enumerate(rows[row]["labels"]) if place and label != -100]
        ratio, gap = (found[at] - old[row, at]).exp(), reference[row, at] - found[at]
        ratio = ratio.clamp(max=1.3) if advantage[row] > 0 else ratio.clamp(min=0.9)
        losses.append(-ratio * advantage[row] + beta * (gap.exp() - gap - 1))
    expected = torch.cat(losses).mean() if mean == "tokens" else sum(x.mean() for x in losses if len(x)) / 8
    assert error((result.loss, grads), outcome(model, expected)) < ROUNDING
    assert (result.terms["clipped"] > 0) == stale


def test_the_example_is_short_and_its_reward_rises():
    path = Path(__file__).parents[2] / "examples/reinforce.py"
    rewards = runpy.run_path(str(path))["main"](steps=40)
    assert len(path.read_text().splitlines()) < 60 and min(rewards[-3:]) > rewards[0] + 0.15
