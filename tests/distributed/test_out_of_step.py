"""Processes that make different calls get an error that names each one's."""

import re
import sys
import time

import pytest
import ranks
import torch
import torch.distributed as dist
from datasets import Dataset
from torch.distributed.fsdp import fully_shard

import wholebatch as wb
from wholebatch.distributed import communicator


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


def splits_without_a_seed(kind):
    order = torch.randperm(20, generator=torch.Generator().manual_seed(dist.get_rank())).tolist()
    rows = [{"x": [float(row)] * 3} for row in range(20)]
    dataset = {
        "list": lambda: [rows[row] for row in order],
        "subset": lambda: torch.utils.data.Subset(rows, order),
        "table": lambda: Dataset.from_list(rows).select(order).flatten_indices(keep_in_memory=True),
    }[kind]()
    step = wb.Step(torch.nn.Linear(3, 1), wb.Mean(lambda model, x: model(x).sum(), len))
    with pytest.raises(ValueError, match=r"data sets of ranks 0 and 1 differ.*seed"):
        step.backward(next(iter(wb.Batches(dataset, 4, lambda rows: torch.tensor([row["x"] for row in rows])))))


@pytest.mark.parametrize("kind", ["list", "subset", "table"])
def test_data_sets_that_differ_are_refused(kind):
    ranks.run(2, splits_without_a_seed, kind)


def test_a_look_at_the_first_batch_after_a_resume_loses_no_row():
    batches = wb.Batches(range(10), 2, list, shuffle=False)
    batches.load_state_dict({"epoch": 0, "position": 4, "seed": 0})
    next(iter(batches))
    assert [rows.examples for rows in batches] == [[4, 5], [6, 7], [8, 9]]


def waits_for_a_busy_rank(said):
    step = wb.Step(torch.nn.Linear(3, 1), wb.Mean(lambda model, x: model(x).sum(), len))
    communicator.PATIENCE, sys.stderr = 0.05, said.with_suffix(f".{dist.get_rank()}").open("w")
    while dist.get_rank() and not (said.exists() and said.read_text()):
        time.sleep(0.01)
    step.evaluate(torch.ones(1, 3))


def test_a_long_wait_is_not_silent(tmp_path):
    ranks.run(2, waits_for_a_busy_rank, said := tmp_path / "said.0")
    assert "Rank 0 has waited 0.05 s for the others in call 1 of Step.evaluate (test_out_of_step.py" in said.read_text()
