import hashlib
import itertools
import warnings

import datasets
import numpy as np
import pyarrow
import pytest
import ranks
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

import wholebatch as wb


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def epochs(batches, count=2):
    return [[rows.examples for rows in batches] for _ in range(count)]


def all_kinds():
    texts = [{"input_ids": [row] * (1 + row * row % 17)} for row in range(23)]
    found = {}
    for name, data in {"plain": list(range(23)), "lengths": texts, "stream": Stream(texts)}.items():
        found[name] = [batch for epoch in epochs(wb.Batches(data, 10, list, seed=3)) for batch in epoch]
    return found


@pytest.mark.parametrize("world", [2, 4])
def test_global_batches_do_not_depend_on_the_process_count(world):
    alone, shares = all_kinds(), ranks.run(world, all_kinds)
    for name, batches in alone.items():
        assert [len(batch) for batch in batches] == [10, 10, 3] * 2 and batches[:3] != batches[3:]
        assert len({str(row) for batch in batches[:3] for row in batch}) == 23
        for index, batch in enumerate(batches):
            together = [row for theirs in shares for row in theirs[name][index]]
            assert together == batch if name == "plain" else sorted(together, key=str) == sorted(batch, key=str)


def test_rows_are_divided_by_tokens_and_not_by_count():
    def share():
        return next(iter(wb.Batches([9, 3, 3, 3], 4, list, shuffle=False, length=int))).examples

    assert ranks.run(2, share) == [[9], [3, 3, 3]]


@given(st.integers(1, 12), st.integers(1, 5), st.integers(0, 9), st.booleans(), st.booleans())
def test_a_restored_state_goes_on_with_the_same_batches(rows, size, stop, shuffle, sized):
    def make():
        return wb.Batches(range(rows) if sized else Stream(range(rows)), size, list, seed=1, shuffle=shuffle)

    def take(batches, count):
        endless = (rows.examples for _ in itertools.count() for rows in batches)
        return list(itertools.islice(endless, count))

    first, second = make(), make()
    before = take(first, stop)
    second.load_state_dict(first.state_dict())
    assert before + take(second, 8) == take(make(), stop + 8)


def test_without_shuffling_batches_follow_the_data():
    batches = wb.Batches(range(5), 2, list, shuffle=False)
    assert len(batches) == 3 and epochs(batches) == [[[0, 1], [2, 3], [4]]] * 2


def test_windows_go_on_until_every_loader_has_ended_and_split_nothing():
    def windows():
        return [list(window) for window in wb.windows(iter(["abc", "de", ""][toys.place()[0]]), 2)]

    assert ranks.run(3, windows) == [[["a", "b"], ["c"]], [["d", "e"], []], [[], []]]


def splitmix(seed, epoch, count):
    state = int.from_bytes(hashlib.sha256(f"{seed} {epoch}".encode()).digest()[:8])
    for _ in range(count):
        x = state = (state + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        yield ((x ^ x >> 31) + 2**63) % 2**64 - 2**63


def test_an_epoch_is_sorted_by_splitmix():
    draws = list(splitmix(5, 0, 70_000))
    assert next(iter(wb.Batches(range(70_000), 70_000, list, seed=5))).examples == sorted(
        range(70_000), key=draws.__getitem__
    )


def test_the_order_that_saved_positions_refer_to_never_changes():
    assert epochs(wb.Batches(range(8), 8, list, seed=1)) == [[[0, 3, 1, 7, 5, 6, 2, 4]], [[5, 7, 1, 3, 0, 2, 6, 4]]]
    (streamed,), _ = epochs(wb.Batches(Stream(range(5000)), 5000, list, seed=1))
    assert streamed[:3] + streamed[-3:] == [3468, 3688, 2554, 4775, 3352, 2107] and sorted(streamed) == list(
        range(5000)
    )


SIZES = [1 + row * row % 17 for row in range(23)]
TEXTS = [{"input_ids": [row] * size} for row, size in enumerate(SIZES)]


class Lazy:
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, index):
        self.loaded.append(index)
        return TEXTS[index]


def shares_and_loads():
    """For each kind of data set, the rows that this process got, and those that it loaded."""
    found, order = {}, [(5 * row + 1) % 23 for row in range(23)]
    scrambled, back = [TEXTS[row] for row in order], [order.index(row) for row in range(23)]

    def record(name, data, loaded=None, **options):
        with warnings.catch_warnings(record=True) as told:
            batches = [rows.examples for rows in wb.Batches(data, 10, list, seed=3, **options)]
        found[name] = [[row["input_ids"][0] for row in rows] for rows in batches], loaded, len(told)

    def watched(table):
        loaded = []
        return table.with_transform(lambda rows: loaded.extend(ids[0] for ids in rows["input_ids"]) or rows), loaded

    record("function", TEXTS, length=lambda row: len(row["input_ids"]))
    record("list", TEXTS)
    record("subset", torch.utils.data.Subset(scrambled, back))
    record("arrow", *watched(datasets.Dataset.from_list(TEXTS)))
    record("selected", *watched(datasets.Dataset.from_list(scrambled).select(back)))
    record("sequence", lazy := Lazy(), lazy.loaded, length=SIZES)
    record("unknown", lazy := Lazy(), lazy.loaded)
    return found


def test_a_process_loads_only_its_own_rows_and_shares_stay_balanced():
    everyone, alone = ranks.run(4, shares_and_loads), shares_and_loads()["list"][0]
    for found in everyone:
        for name, (batches, loaded, notices) in found.items():
            assert loaded is None or loaded == [row for batch in batches for row in batch], name
            assert name == "unknown" or (batches, notices) == found["function"][::2], name
    assert max(found["unknown"][2] for found in everyone) == 1
    for index, batch in enumerate(alone):
        assert [row for found in everyone for row in found["unknown"][0][index]] == batch
        assert sorted(row for found in everyone for row in found["arrow"][0][index]) == sorted(batch)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    [
        list,
        np.array,
        torch.tensor,
        pyarrow.array,
        lambda lengths: datasets.Dataset.from_dict({"length": lengths})["length"],
        lambda lengths: datasets.Dataset.from_dict({"length": lengths}).to_pandas()["length"].set_axis([2, 0, 1]),
    ],
)
def test_a_sequence_of_lengths_also_plans_the_passes(form):
    seen, model = [], torch.nn.Linear(1, 1)
    objective = wb.Mean(lambda model, micro: seen.append(micro) or model.weight.sum(), lambda micro: 1)
    [rows] = wb.Batches("abc", 3, "".join, seed=1, length=form([1, 9, 2]))
    wb.Step(model, objective, micro_tokens=8).backward(rows)
    assert [sorted(micro) for micro in seen] == [["b"], ["a", "c"]]


@pytest.mark.parametrize(
    ("data", "length", "message"),
    [
        ("abc", [1, 2], r"shape \[2\] for 3 examples"),
        ("abc", [1, -2, 3], "it has -2"),
        ("abc", [1, 2.5, 3], "it has 2.5"),
        ("abc", "length", "this str is neither"),
        ("abc", 7, "this int is neither"),
        (Stream("abc"), [1, 2, 3], "needs a function"),
    ],
)
def test_lengths_that_do_not_fit_the_data_are_refused(data, length, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.Batches(data, 2, list, length=length)


def test_rows_refuse_too_few_lengths():
    with pytest.raises(ValueError, match="2 entries for 3 examples"):
        wb.Rows([1, 2, 3], list, length=[1, 2])


def grouped(stream):
    data = [{"input_ids": [row] * (1 + row * row % 7)} for row in range(18)]
    batches = wb.Batches(Stream(data) if stream else data, 12, list, seed=1, group_size=3)
    return [([row["input_ids"][0] for row in rows.examples], rows.places) for rows in batches]


@pytest.mark.parametrize("stream", [False, True])
def test_groups_are_shuffled_and_divided_whole_and_rows_know_their_place(stream):
    alone, shares = grouped(stream), ranks.run(2, grouped, stream)
    order = [row for rows, _ in alone for row in rows]
    assert order != sorted(order) == list(range(18))
    for (whole, _), *theirs in zip(alone, *shares, strict=True):
        assert sorted(place for _, places in theirs for place in places) == list(range(len(whole)))
        for rows, places in theirs:
            assert rows and rows == [whole[place] for place in places]
            assert rows == [first + offset for first in rows[::3] if first % 3 == 0 for offset in range(3)]
