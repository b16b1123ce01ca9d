"""Cutting and dividing the tree of rows' common prefixes."""

import math
import random

import pytest
import ranks
from hypothesis import given
from hypothesis import strategies as st

import wholebatch as wb
from wholebatch.batching.plan import Limits
from wholebatch.batching.tree import PrefixTree, as_bytes

LIMIT = st.one_of(st.just(math.inf), st.integers(1, 60))
ROWS = st.lists(st.lists(st.sampled_from([0, 0, 0, 1, 256]), max_size=40), min_size=1, max_size=20).filter(any)


def tree_of(rows):
    return PrefixTree(list(map(as_bytes, rows)))


def prefixes(rows):
    return [tuple(row[: end + 1]) for row in rows for end in range(len(row))]


@given(ROWS)
def test_a_node_is_a_distinct_prefix(rows):
    tree = tree_of(rows)
    pairs = set(zip(tree.nodes().tolist(), prefixes(rows), strict=True))
    assert len(pairs) == len(set(prefixes(rows))) == tree.size
    assert {node for node, _ in pairs} == set(range(tree.size))


@given(ROWS, LIMIT, LIMIT)
def test_every_node_runs_once_within_the_limits_after_its_ancestors(rows, most_rows, most_tokens):
    tree = tree_of(rows)
    prefix_of = dict(zip(tree.nodes().tolist(), prefixes(rows), strict=True))
    cuts, node, held = tree.cut(Limits(most_rows, most_tokens)), 0, []
    for cut in cuts:
        assert cut.tokens <= most_tokens and len(cut.branches) <= most_rows
        own = [prefix_of[node + at] for at in range(cut.tokens - cut.again)]
        again = prefixes([own[0][: cut.again]])
        assert [len(x) - 1 for x in again + own] == [depth for branch in cut.branches for depth in range(*branch)]
        last = prefixes([own[-1]])
        held.append([x for x in last if x in again + own])
        assert [x for index, count in cut.reads for x in held[index][:count]] == prefixes([own[0][:-1]])[cut.again :]
        assert all(len(held[index][count - 1]) in cuts[index].forks for index, count in cut.reads)
        node += len(own)
    assert node == tree.size


@given(ROWS, st.integers(1, 30))
def test_only_its_ancestors_wait_while_a_pass_runs(rows, tokens):
    cuts = tree_of(rows).cut(Limits(tokens=tokens))
    for cut in cuts:
        parents = [index for index, _ in cut.reads]
        assert all({index for index, _ in cuts[parent].reads} <= set(parents) for parent in parents)


def conversations(count, system, turns, seed=0):
    """A row for each turn, which ends in tokens that the next row lacks."""
    generator, rows = random.Random(seed), []
    for number in range(count):
        text = [0] * system + [number]
        for _ in range(turns):
            text = text + generator.choices(range(1, 999), k=generator.randint(20, 200))
            rows.append([*text, 1000, 1000])
    return rows


@pytest.mark.parametrize(("system", "turns"), [(25, 1), (80, 1), (300, 1), (300, 15), (5000, 4)])
def test_passes_are_full_and_repeat_little(system, turns):
    tree = tree_of(conversations(120 // turns, system, turns))
    cuts = tree.cut(Limits(tokens=2048))
    assert sum(cut.tokens for cut in cuts) <= 1.05 * tree.size and len(cuts) <= 2 * tree.size / 2048
    assert any(cut.reads for cut in cuts) == (system > 80)


def test_passes_are_about_equally_full():
    tree = tree_of([[0] * 10 + [row] * 90 for row in range(1, 25)])
    assert max(cut.tokens for cut in tree.cut(Limits(tokens=2048))) < 1200


def test_a_long_row_stays_whole_where_it_may():
    tree = tree_of([[1] * 100])
    assert [cut.tokens for cut in tree.cut(Limits(tokens=40, row=100))] == [100]
    assert [cut.tokens for cut in tree.cut(Limits(tokens=40, row=99))] == [40, 60]


@given(ROWS, st.integers(1, 5))
def test_each_row_goes_to_one_process(rows, processes):
    shares = tree_of(rows).divide(processes)
    assert len(shares) == processes and sorted(row for share in shares for row in share) == list(range(len(rows)))


@pytest.mark.parametrize(("count", "turns", "processes"), [(12, 8, 3), (200, 1, 4), (2, 8, 2)])
def test_processes_get_whole_subtrees_of_equal_size(count, turns, processes):
    rows = conversations(count, 100, turns)
    sizes = [tree_of([rows[row] for row in share]).size for share in tree_of(rows).divide(processes)]
    assert sum(sizes) == tree_of(rows).size + 100 * (processes - 1) and max(sizes) < 1.2 * sum(sizes) / processes


def test_a_subtree_that_outweighs_the_rest_is_split():
    rows = [[5] * 100 + [row] * 50 for row in range(6, 46)] + [[4] * 30]
    assert [len(share) for share in tree_of(rows).divide(2)] in ([20, 21], [21, 20])


def test_batches_divides_by_the_tree():
    import datasets

    rows = [{"input_ids": row, "row": at // 4} for at, row in enumerate(conversations(6, 50, 4))]
    sets = [rows, datasets.Dataset.from_list(rows).shuffle(0)]

    def conversations_here():
        return [[x["row"] for x in next(iter(wb.Batches(data, 24, list))).examples] for data in sets]

    for first, second in zip(*ranks.run(2, conversations_here), strict=True):
        assert len(first) == len(second) == 12 and not set(first) & set(second)
