import math
import random

from hypothesis import given
from hypothesis import strategies as st

from wholebatch.batching.plan import Limits, cost, divide, plan

LIMIT = st.integers(1, 40) | st.just(math.inf)


def test_short_rows_share_a_pass_and_a_long_one_runs_alone():
    assert plan([8, 2, 2, 2, 2], Limits(tokens=8)) == [[0], [1, 2, 3, 4]]
    assert plan([2, 9, 2], Limits(tokens=8)) == [[1], [0, 2]]
    assert plan([5, 3, 5, 3], Limits(tokens=8), packed=True) == [[0, 1], [2, 3]]


def test_a_new_pass_starts_where_padding_would_cost_more():
    assert plan([100, 99, 10, 10], Limits(padding=20)) == [[0, 1], [2, 3]]


@given(st.lists(st.integers(0, 30), max_size=40), LIMIT, LIMIT, st.booleans())
def test_every_row_runs_once_within_the_limits(lengths, rows, tokens, packed):
    passes = plan(lengths, Limits(rows, tokens), packed)
    assert sorted(row for some in passes for row in some) == list(range(len(lengths)))
    for some in passes:
        sizes = [lengths[row] for row in some]
        assert 0 < len(some) <= rows
        assert len(some) == 1 or cost(sizes, packed) <= tokens
    if len(lengths) <= rows and cost(lengths, packed) <= tokens:
        assert len(passes) <= 1


@given(st.lists(st.integers(0, 30), max_size=40), st.integers(1, 9))
def test_no_process_is_more_than_one_row_ahead(costs, ranks):
    shares = divide(costs, ranks)
    assert sorted(row for share in shares for row in share) == list(range(len(costs)))
    loads = [sum(costs[row] for row in share) for share in shares]
    assert len(loads) == ranks and max(loads) - min(loads) <= max(costs, default=0)


def test_long_tailed_lengths_balance_within_two_percent():
    generator = random.Random(0)
    costs = [min(2048, generator.lognormvariate(5, 0.8)) for _ in range(256 * 32)]
    assert max(sum(costs[row] for row in share) for share in divide(costs, 256)) <= 1.02 * sum(costs) / 256
