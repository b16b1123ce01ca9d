"""The chunked head against cross-entropy on full logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from wholebatch.fast import head
from wholebatch.fast.head import Head

CLASSES, CHUNK = 50, 4
TAILS = {
    "none": lambda logits: logits,
    "soft cap": lambda logits: torch.tanh(logits / 2) * 2,
    "in place": lambda logits: logits.mul_(3),
    "cut vocabulary": lambda logits: logits[..., :40],
}
LAYERS = {
    "linear": lambda: nn.Linear(6, CLASSES),
    "composite": lambda: nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.Linear(6, CLASSES)),
}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setitem(head.CHUNK, "cpu", CLASSES * CHUNK)


class Largest(TorchDispatchMode):
    """The most rows of logits in any tensor."""

    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (CLASSES,):
            self.rows = max(self.rows, result.numel() // CLASSES)
        return result


def logprobs(layer, tail, hidden, reads, targets, summed=False, lockstep=False):
    with torch.no_grad():
        traced = Head.trace(layer, lambda: tail(layer(hidden)), lockstep=lockstep)
    arguments = lambda: (tail(layer(hidden)), None), hidden.shape[1], reads, targets
    return lambda: traced.logprobs(*arguments, summed=summed)[0]


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("count", [0, 3, 18])
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("kind", LAYERS)
def test_equals_full_logits_which_never_exist(kind, tail, count, summed):
    layer, tail = LAYERS[kind]().double(), TAILS[tail]
    hidden = torch.randn(3, 9, 6, dtype=torch.float64, requires_grad=True)
    reads, targets, inputs = torch.randint(27, (count,)), torch.randint(40, (count,)), [hidden, *layer.parameters()]
    upstream = torch.full((count,), 0.3).double() if summed else torch.randn(count).double()
    expected = tail(layer(hidden)).log_softmax(-1).flatten(0, 1)[reads, targets]
    run = logprobs(layer, tail, hidden, reads, targets, summed)
    with Largest() as largest:
        got = run()
        grads = torch.autograd.grad(got, inputs, upstream)
        with torch.no_grad():
            evaluated = run()
    reference = [expected, expected, *torch.autograd.grad(expected, inputs, upstream)]
    torch.testing.assert_close([got, evaluated, *grads], reference, rtol=1e-10, atol=1e-12)
    assert largest.rows <= 6  # the weight's transpose has 6


@pytest.mark.parametrize("tail", ["none", "soft cap"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_it_is_as_accurate_as_full_logits(dtype, tail):
    layer, hidden = nn.Linear(6, CLASSES), torch.randn(1, 30, 6, requires_grad=True)
    reads, upstream, tail = torch.arange(30), torch.randn(30), TAILS[tail]

    def gradient(run, autocast=True):
        with torch.autocast("cpu", dtype, enabled=autocast):
            output = run()
        return torch.cat([x.flatten() for x in torch.autograd.grad(output, [hidden, *layer.parameters()], upstream)])

    def full():
        return tail(layer(hidden)).float().log_softmax(-1)[0, reads, reads]

    exact, got = gradient(full, autocast=False), gradient(logprobs(layer, tail, hidden, reads, reads))
    assert 1e-5 < (got - exact).norm() < 2 * (gradient(full) - exact).norm()


@pytest.mark.parametrize("kind", LAYERS)
def test_lockstep_calls_each_module_once_whatever_the_targets(kind):
    layer, hidden = LAYERS[kind](), torch.randn(3, 9, 6)
    runs = [logprobs(layer, TAILS["none"], hidden, torch.arange(n), torch.arange(n), lockstep=True) for n in (0, 18)]
    calls = []
    for module in layer.modules():
        module.register_forward_pre_hook(lambda module, args: calls.append(module))
    for run in runs:
        run().sum().backward()
        with torch.no_grad():
            run()
    assert calls == [*layer.modules()] * 4


def test_the_backward_of_a_sum_does_not_read_a_linear_weight():
    layer, hidden = nn.Linear(6, CLASSES), torch.randn(1, 9, 6, requires_grad=True)
    targets = torch.arange(9)
    expected = torch.autograd.grad(-F.cross_entropy(layer(hidden)[0], targets, reduction="sum"), hidden)
    got = logprobs(layer, TAILS["none"], hidden, targets, targets, summed=True)().sum()
    layer.weight.data.fill_(torch.nan)
    torch.testing.assert_close(torch.autograd.grad(got, hidden), expected)


def test_loss_scale_protects_small_fp16_gradients():
    layer, hidden = nn.Linear(6, CLASSES), torch.zeros(1, 9, 6)
    layer.bias.data = torch.tensor([20.0] + [0.0] * (CLASSES - 1))  # the other probabilities are 2e-9
    with torch.autocast("cpu", torch.float16):
        got = logprobs(layer, TAILS["none"], hidden, torch.arange(9), torch.zeros(9).long(), summed=True)()
    (-got.sum() * 2**15).backward()
    assert layer.bias.grad[1].item() == pytest.approx(9 * 2**15 * torch.e**-20, rel=2e-3)
