"""Linear layers through oneDNN, as on a processor where it is the faster library."""

import language_models as lm
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import wholebatch as wb
from wholebatch.fast.cpu import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")


@pytest.fixture(autouse=True, scope="module")
def calls():
    found, own = [], products._onednn_linear
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "onednn_is_faster", lambda: True)
        patch.setattr(products, "_onednn_linear", lambda *args: found.append(None) or own(*args))
        yield found


def strided(shape, kind):
    if kind == "transposed":
        return torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    return torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2] if kind == "sliced" else torch.randn(shape)


KINDS = st.sampled_from(["dense", "transposed", "sliced"])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from([(), (3,), (70,), (5, 14), (2, 3, 12)]), KINDS, KINDS, st.booleans(), st.booleans())
def test_outputs_and_gradients_of_two_orders(rows, x_kind, weight_kind, bias, twice):
    torch.manual_seed(0)
    inputs = [strided((*rows, 65), x_kind), strided((72, 65), weight_kind), *[torch.randn(72)] * bias]
    found = []
    for linear, dtype in [(products._linear, torch.float32), (F.linear, torch.float64)]:
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        output = linear(*leaves).mul_(2)
        grads = torch.autograd.grad(output.square().sum(), leaves, create_graph=twice)
        second = torch.autograd.grad(grads[0].square().sum(), leaves) if twice else []
        found.append([output, *grads, *second])
    assert all((got - exact).norm() <= 1e-5 * exact.norm() for got, exact in zip(*found, strict=True))


@pytest.mark.parametrize("rows", [(), (3, 1), (2, 40)])
def test_the_product_for_decoding(rows):
    inputs = torch.randn(*rows, 8), torch.randn(5, 8), torch.randn(5)
    torch.testing.assert_close(products._weight_first(*inputs), F.linear(*inputs))


def test_its_trial_refuses_a_wrong_product(monkeypatch):
    assert products._is_right()
    monkeypatch.setattr(products, "_onednn_linear", lambda x, weight, bias: F.linear(x, weight))
    assert not products._is_right()


def test_transforms_and_tracers_still_work():
    x, weight = torch.randn(2, 64, 64)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(products._linear(forward_ad.make_dual(x, x), weight)).tangent
    output = products._linear(x.requires_grad_(), weight)
    [grads] = torch.autograd.grad(output, x, torch.stack([x, 2 * x]), is_grads_batched=True)
    traced = torch.fx.symbolic_trace(lambda x, weight, bias: products._linear(x, weight, bias))
    torch.testing.assert_close([tangent, traced(x, weight, None), grads[1]], [output, output, 2 * x @ weight])


@pytest.mark.parametrize("adapted", [False, True])
def test_a_step_uses_it_and_leaves_torch_as_it_was(calls, adapted):
    model, rows, own = lm.build("llama", hidden_size=64, intermediate_size=96), lm.examples(), F.linear
    model = lm.adapt(model) if adapted else model
    exact = lm.outcome(model, lm.per_row_loss(model, rows))
    for fast in (True, False):
        calls.clear()
        loss = wb.Step(model, wb.losses.causal_lm(), fast=fast).backward(lm.collate(rows)).loss
        assert lm.error((loss, lm.take_gradients(model)), exact) < 3e-5
        assert bool(calls) == fast and F.linear is own
