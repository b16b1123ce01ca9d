"""Processes that make different calls get an error that names each one's."""

import re

import pytest
import ranks
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import wholebatch as wb


def evaluates_alone(step, batches, first):
    for batch in batches:
        step.backward(batch)
        if first:
            step.evaluate(batch)


def peeks_alone(step, batches, first):
    if first:
        next(iter(batches))
    for batch in batches:
        step.backward(batch)


def leaves_a_loop_alone(step, batches, first):
    for window in wb.windows([torch.ones(1, 3)] * 3, 1):
        if first:
            break
        step.backward(window)
    next(wb.windows([torch.ones(1, 3)], 1))


def error_of(script, sharded):
    model = torch.nn.Linear(3, 1)
    step = wb.Step(fully_shard(model) if sharded else model, wb.Mean(lambda model, x: model(x).sum(), len))
    with pytest.raises(RuntimeError, match="out of step") as caught:
        script(step, wb.Batches(torch.randn(12, 3), 4, torch.stack), dist.get_rank() == 0)
    return re.sub(r"line \d+", "line N", str(caught.value))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("script", "first", "others"),
    [
        (evaluates_alone, "call 1 of Step.evaluate on the batch from row 0 of epoch 0", "call 2 of Step.backward"),
        (peeks_alone, "call 1 of Step.backward on the batch from row 0 of epoch 1", "call 1 of Step.backward"),
        (leaves_a_loop_alone, "_windows", "call 1 of Step.backward"),
    ],
)
def test_each_rank_gets_an_error_with_every_call_and_line(script, first, others, sharded):
    [message] = set(ranks.run(3, error_of, script, sharded))
    assert f"rank 0 is in {first} (test_out_of_step.py, line N); rank 1 (and 1 more) is in {others}" in message
