import pytest
import torch
import torch.nn.functional as F

from wholebatch.losses import tiles
from wholebatch.losses.tiles import cosine_loss, cross_entropy


@pytest.mark.parametrize("seed", range(8))
def test_gradients_equal_autograds_for_any_length_of_vector(seed, monkeypatch):
    monkeypatch.setitem(tiles.TILE_ELEMENTS, "cpu", [1, 20, 1000][seed % 3])
    torch.manual_seed(seed)
    lengths = torch.tensor([0, 1e-14, 1e-6, 1, 1, 1e6, 1], dtype=torch.float64)[:, None]
    inputs = [(torch.randn(7, 5, dtype=torch.float64) * lengths[torch.randperm(7)]).requires_grad_() for _ in range(2)]
    inputs.append(torch.full([1] * (seed % 2), 3.0, dtype=torch.float64, requires_grad=True))
    targets = torch.randint(7, (7,))
    hidden = (torch.rand(7, 7) < 0.3).scatter(1, targets[:, None], False)

    scores = inputs[2] * F.normalize(inputs[0]) @ F.normalize(inputs[1]).T
    plain = F.cross_entropy(scores.masked_fill(hidden, -torch.inf), targets, reduction="sum")
    tiled = cosine_loss(*inputs[:2], cross_entropy(targets[:, None], hidden=hidden.__getitem__), inputs[2])
    torch.testing.assert_close(tiled, plain)
    torch.testing.assert_close(torch.autograd.grad(0.3 * tiled, inputs), torch.autograd.grad(0.3 * plain, inputs))


def test_half_precision_vectors_are_scored_in_fp32():
    vectors, targets = torch.randn(2, 9, 8, generator=torch.Generator().manual_seed(0)).bfloat16(), torch.arange(9)
    with torch.autocast("cpu"):
        loss = cosine_loss(*vectors, cross_entropy(targets[:, None]), 100.0)
    assert loss == cosine_loss(*vectors.float(), cross_entropy(targets[:, None]), 100.0)
