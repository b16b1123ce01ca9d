"""What reaches a callback, for each form of share."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from transformers import BatchEncoding

import wholebatch as wb

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    x: torch.Tensor


def micros(batch, model=None, **limits):
    seen = []
    objective = wb.Mean(lambda model, micro: seen.append(micro) or 0.0, lambda micro: 1)
    wb.Step(model or nn.Linear(1, 1), objective, **limits).backward(batch)
    return seen


def test_any_nesting_is_cut_by_row_and_keeps_its_types():
    x = torch.arange(3)
    batch = {
        "pair": Pair(x, [x, BatchEncoding({"x": x})]),
        "record": Record(x),
        "array": np.arange(3),
        "texts": ["a", "b", "c"],
        "numbers": [0, 1, 2],
        "constants": {"none": None, "name": "abc", "rate": 0.5, "scalar": torch.tensor(7), "size": (1, 2, 3)},
    }
    *_, last = micros(batch, micro_rows=2)
    cut = [last["pair"].left, last["pair"].right[0], last["pair"].right[1].x, last["record"].x, last["array"]]
    assert [item.tolist() for item in cut] == [[2]] * 5
    assert (last["texts"], last["numbers"], last["constants"]) == (["c"], [2], batch["constants"])


def test_a_collated_batch_keeps_its_padding_which_counts_as_tokens():
    mask = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, 1], [1, 0, 0, 0]])
    assert [micro["attention_mask"].shape for micro in micros({"attention_mask": mask}, micro_tokens=8)] == [(2, 4)] * 2


def test_rows_are_sorted_by_length_before_they_are_collated():
    examples = [{"input_ids": [0] * size} for size in (2, 8, 2, 2, 2)]
    rows = wb.Rows(examples, lambda rows: tuple(len(row["input_ids"]) for row in rows))
    assert micros(rows, micro_tokens=8) == [(8,), (2, 2, 2, 2)]
    assert micros(wb.Rows([1, 9, 2], tuple, length=int), micro_tokens=8) == [(9,), (1, 2)]


def test_flattened_patches_are_refused_when_collated_and_work_as_rows():
    def collate(rows):
        return {"patches": torch.cat(rows), "sizes": torch.tensor([len(row) for row in rows])}

    with pytest.raises(ValueError, match=r"batch\['patches'\] has 12.*Rows"):
        micros(collate([torch.ones(4), torch.ones(8)]))
    found = micros(wb.Rows([torch.ones(2), torch.ones(0)], collate), micro_rows=1)
    assert [len(micro["patches"]) for micro in found] == [2, 0]


def test_an_opaque_batch_is_not_taken_for_an_empty_one():
    with pytest.raises(TypeError, match="no rows can be found"):
        micros(iter([1, 2]))


def test_a_token_limit_on_rows_without_lengths_says_what_it_counts():
    with pytest.warns(wb.Notice, match="one token"):
        assert [len(micro) for micro in micros(torch.ones(5, 3), micro_tokens=2)] == [2, 2, 1]


def test_without_limits_passes_are_small_for_a_large_model_and_for_little_memory():
    batch, wide = {"input_ids": torch.ones(64, 128)}, nn.Sequential(*[nn.Linear(1, 30_000)] * 1)
    assert len(micros(batch)) == 1
    assert len(micros(batch, wide)) == 8
    assert len(micros(batch, wide, memory=1)) == 64


@pytest.mark.parametrize("limit", [{"micro_rows": 0}, {"micro_tokens": -1}, {"memory": "16GB"}])
def test_an_impossible_limit_is_named(limit):
    with pytest.raises(ValueError, match=next(iter(limit))):
        micros(torch.ones(1), **limit)


@pytest.mark.parametrize("sizes", [(5, 6), (6, 5)])
def test_a_list_that_fits_the_rows_of_only_some_batches_is_refused(sizes):
    step = wb.Step(nn.Linear(1, 1), wb.Mean(lambda model, micro: micro["x"].sum(), len), micro_rows=2)
    first, second = ({"x": torch.ones(size), "weights": [1, 2, 3, 4, 5, 6]} for size in sizes)
    step.backward(first)
    with pytest.raises(ValueError, match=r"batch\['weights'\].*make it a tuple"):
        step.backward(second)


@pytest.mark.parametrize("limits", [{"micro_rows": 1}, {"micro_rows": 5}, {"micro_tokens": 20}])
def test_a_group_of_rows_stays_in_one_pass(limits):
    rows = wb.Rows(range(8), tuple, length=[1, 9, 2, 2, 8, 1, 3, 1], group_size=2)
    pairs = [micro[at : at + 2] for micro in micros(rows, **limits) for at in range(0, len(micro), 2)]
    assert sorted(pairs) == [(0, 1), (2, 3), (4, 5), (6, 7)]


def test_an_objectives_groups_count_towards_micro_rows_and_must_be_whole():
    seen = []
    objective = wb.Mean(lambda model, x: seen.append(x.tolist()) or 0.0, len, spec=wb.InputSpec(group_size=2))
    step = wb.Step(nn.Linear(1, 1), objective, micro_rows=5)
    step.evaluate(torch.arange(6))
    assert seen == [[0, 1, 2, 3], [4, 5]]
    with pytest.raises(ValueError, match=r"5 rows.*groups of 2"):
        step.evaluate(torch.arange(5))
