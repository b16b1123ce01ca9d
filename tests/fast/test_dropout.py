import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import BertConfig, BertModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import wholebatch as wb
from wholebatch.fast.cpu import dropout
from wholebatch.models.loading import set_checkpointing
from wholebatch.swaps import swapped

SIZE = 1 << 23


def assert_rate(events, rate):
    assert abs(events.float().mean().item() - rate) < 4.5 * math.sqrt(rate * (1 - rate) / events.numel())


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.25, 0.3, 0.999])
def test_the_rate_is_exact_and_not_rounded_to_a_byte(rate):
    dropped = dropout.keep_mask(torch.Size([SIZE]), rate) == 0
    assert_rate(dropped, rate)
    assert_rate(dropped[-SIZE // 16 :], rate)
    for byte in range(8):
        assert_rate(dropped[byte::8], rate)


@pytest.mark.parametrize("lag", [1, 2, 7, 8, 384])
def test_draws_are_independent(lag):
    first, second = (dropout.keep_mask(torch.Size([SIZE]), 0.1) == 0 for _ in range(2))
    assert_rate(first[lag:] & first[:-lag], 0.01)
    assert_rate(first & second, 0.01)


@pytest.mark.parametrize("kind", ["none", "causal", "padding"])
def test_attention_equals_the_plain_one_with_the_same_draws(kind):
    inputs = [torch.randn(2, 4, 80, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    seen = torch.ones(2, 1, 80, 80, dtype=torch.bool)
    if kind == "padding":
        seen[0, ..., 50:] = seen[1, :, 3] = False
    torch.manual_seed(1)
    found = dropout.attention(*inputs, seen if kind == "padding" else None, 0.2, kind == "causal")
    torch.manual_seed(1)
    keep = dropout.keep_mask(torch.Size([2, 4, 80, 80]), 0.2)
    identity = torch.eye(80, dtype=torch.float64).expand(2, 4, 80, 80)
    weights = F.scaled_dot_product_attention(*inputs[:2], identity, seen.tril() if kind == "causal" else seen)
    expected = (weights * keep / 0.8) @ inputs[2]
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)
    upstream = torch.randn_like(found)
    grads = [torch.autograd.grad(output, inputs, upstream) for output in (found, expected)]
    torch.testing.assert_close(*grads, rtol=1e-10, atol=1e-12)


def test_a_layer_scales_what_it_keeps_and_so_does_its_gradient():
    layer, x = nn.Dropout(0.1), torch.rand(1 << 18, dtype=torch.float64).add(1).requires_grad_()
    with swapped(dropout.swaps(layer)):
        y = layer(x)
    y.sum().backward()
    assert type(y.grad_fn).__name__ == "_MaskedBackward"
    assert_rate(y == 0, 0.1)
    torch.testing.assert_close(y, x * (y != 0) / 0.9)
    torch.testing.assert_close(x.grad, (y != 0).double() / 0.9)


def test_replays_and_checkpointing_repeat_the_draws_and_the_model_is_left_alone(monkeypatch):
    config = BertConfig(vocab_size=9, hidden_size=128, num_hidden_layers=1, num_attention_heads=4, intermediate_size=8)
    model, ids = BertModel(config, add_pooling_layer=False).double(), torch.randint(9, (8, 64))
    objective = wb.Coupled(
        {"x": lambda model, ids: model(ids).last_hidden_state[:, 0]}, lambda _, batch: batch["x"].prod(0).sum()
    )
    shapes, draw, attention = set(), dropout.keep_mask, ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setattr(dropout, "keep_mask", lambda shape, rate: shapes.add(len(shape)) or draw(shape, rate))

    def gradient(**options):
        model.zero_grad()
        torch.manual_seed(3)
        wb.Step(model, objective, micro_rows=4, **options).backward({"x": ids})
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    gradient(fast=False)
    assert not shapes
    kept = gradient()
    assert shapes == {3, 4}
    set_checkpointing(model)
    torch.testing.assert_close(gradient(memory=1), kept, rtol=1e-9, atol=1e-12)
    assert ALL_ATTENTION_FUNCTIONS["sdpa"] is attention
    assert not any("forward" in vars(module) for module in model.modules())
