"""Metrics against worked values and naive loops."""

import math

import pytest
import tiny_towers
import torch

from wholebatch import metrics


def test_ranking_metrics_on_worked_values():
    queries = torch.tensor([[3.0, 2, 1], [1, 1, 1]])
    found = metrics.ranking_metrics(queries, torch.eye(3), torch.tensor([[0, 0], [0, 2], [1, 0]]))
    ndcg = ((1 + 1 / 2) / (1 + 1 / math.log2(3)) + 1 / 2) / 2
    assert found == pytest.approx({"mrr": (1 + 1 / 3) / 2, "ndcg@10": ndcg, "recall@1": 0.25, "recall@10": 1})


def test_a_querys_own_text_is_ranked_only_if_it_is_relevant():
    texts, same = torch.tensor([[1.0, 0], [1, 0.1], [0, 1]]), torch.arange(3).expand(2, 3).T
    assert set(metrics.ranking_metrics(texts, texts, torch.tensor([[0, 1], [1, 0], [2, 2]]), same).values()) == {1}


@pytest.mark.parametrize("seed", range(5))
def test_the_threshold_is_the_best_of_all(seed):
    torch.manual_seed(seed)
    scores = torch.randn(40, 2).round(decimals=1)
    first = (scores[:, 0] - scores[:, 1] + torch.randn(40) / 2).round().sign() / 2 + 0.5
    label = torch.stack([first, 1 - first], 1)
    threshold, best = metrics.best_threshold(scores, label)
    grid = torch.linspace(0, 1, 501, dtype=torch.float64)
    curve = [tiny_towers.naive_tie_aware(scores, label, point) for point in grid.tolist()]
    assert metrics.tie_aware_accuracy(scores, label, grid).tolist() == pytest.approx(curve)
    assert best == pytest.approx(tiny_towers.naive_tie_aware(scores, label, threshold))
    assert best >= max(curve) - 1e-12


def test_rounding_in_a_repeated_pair_does_not_move_the_threshold():
    scores = torch.tensor([[0.1, 0], [1, 0], [1, 0], [3, 0]])
    label = torch.tensor([[0.5, 0.5], [0.5, 0.5], [1, 0], [1, 0]])
    expected = metrics.best_threshold(scores, label)
    scores[2, 0] += 1e-6
    assert metrics.best_threshold(scores, label) == pytest.approx(expected, rel=1e-5)


def test_plain_accuracy_leaves_out_ties():
    scores = torch.tensor([[2.0, 1], [2, 1], [1, 2], [1, 1], [9, 0]])
    label = torch.tensor([[1, 0], [0, 1], [0.3, 0.7], [1, 0], [0.5, 0.5]])
    assert metrics.accuracy(scores, label) == 2.5 / 4
    assert math.isnan(metrics.accuracy(scores[4:], label[4:]))
