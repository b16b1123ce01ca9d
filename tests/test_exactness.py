"""Raw gradients on every rank against one plain pass, over seeded random shares, forms and limits."""

import random

import pytest
import ranks
import torch
import toys
from torch.nn.parallel import DistributedDataParallel

import wholebatch as wb

KINDS = {
    "mean": (toys.Tagger, toys.tagging, toys.mean_case),
    "coupled": (toys.Towers, toys.matching, toys.coupled_case),
}


def random_layouts(kind):
    build, objective, case = KINDS[kind]
    losses = []
    for seed in range(40):
        generator = random.Random(seed)
        torch.manual_seed(seed * 10 + toys.place()[0])  # Ranks start apart: the step must broadcast.
        model = build()
        wrapped = DistributedDataParallel(model) if seed % 2 else model
        step = wb.Step(wrapped, objective(), **toys.any_limits(generator))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            batch, plain = case(generator)
            loss, expected = toys.reference(model, plain)
            assert step.evaluate(batch).loss == pytest.approx(loss, rel=1e-12)
            assert all(p.grad is None for p in model.parameters())
            result = step.backward(batch)
            assert result.loss == pytest.approx(loss, rel=1e-12)
            toys.assert_same(toys.gradients(model), expected)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(result.loss)
    return losses


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_equal_one_plain_pass(kind, world):
    losses = ranks.run(world, random_layouts, kind)
    assert all(theirs == losses[0] for theirs in losses)
