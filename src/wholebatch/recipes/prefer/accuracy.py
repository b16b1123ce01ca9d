"""How often scores agree with people's choices. `scores` and `label` have shape [rows, 2]."""

import torch
import torch.nn.functional as F
from torch import Tensor


def margin(scores: Tensor) -> Tensor:
    """The first image's probability minus the second's."""
    return torch.tanh((scores[:, 0].double() - scores[:, 1].double()) / 2)


def accuracy(scores: Tensor, label: Tensor) -> float:
    """On rows without a tie, and NaN if there are none. Equal scores are half right."""
    choice = (label[:, 0] - label[:, 1]).sign()
    return _credit(margin(scores).sign(), choice)[choice != 0].mean().item()


def tie_aware_accuracy(scores: Tensor, label: Tensor, thresholds: Tensor) -> Tensor:
    """For each threshold, the mean credit when a margin of at most that much predicts a tie."""
    margins, choice = margin(scores), (label[:, 0] - label[:, 1]).sign()
    gaps, order = margins.abs().sort()
    decided, tied = _credit(margins.sign(), choice), _credit(torch.zeros_like(margins), choice)
    gained = F.pad((tied - decided)[order].cumsum(0), (1, 0))
    return (decided.sum() + gained[torch.searchsorted(gaps, thresholds, right=True)]) / len(scores)


def best_threshold(scores: Tensor, label: Tensor) -> tuple[float, float]:
    """The lowest threshold with the highest tie-aware accuracy, and that accuracy.

    Between 0 and 1 it lies halfway between two margins, so that rounding moves no row across it.
    """
    gaps = margin(scores).abs().nan_to_num().unique()
    thresholds = F.pad(F.pad((gaps[:-1] + gaps[1:]) / 2, (1, 0)), (0, 1), value=1)
    found = tie_aware_accuracy(scores, label, thresholds)
    return thresholds[found.argmax()].item(), found.max().item()


def _credit(predicted: Tensor, choice: Tensor) -> Tensor:
    """1 for a match, 0.5 if exactly one of the two is a tie, and 0 otherwise. Each is 1, 0 for a tie, or -1."""
    return 1 - (predicted - choice).abs() / 2
