import itertools

import pytest
import ranks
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
