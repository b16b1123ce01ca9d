"""The commands' engines in half precision: what is gathered, summed, multiplied and kept, and in which type."""

import copy
from collections import Counter
from functools import partial

import language_models
import pytest
import torch
import torch.distributed as dist
from distributed import engines
from runs import strategy_of
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import wholebatch as wb
from wholebatch.distributed.experts import autocast_experts
from wholebatch.models.loading import DTYPES

# ZeRO 3 leaves a parameter of under 100,000 numbers gathered, so the experts are larger than that.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "output_router_logits": False, "initializer_range": 0.05}
ALL_EXPERTS = {"num_experts_per_tok": 4}  # Or rounding would send a token elsewhere.
ENGINES = ["ddp", "fsdp", "deepspeed"]


class Traffic(TorchDispatchMode):
    """The numbers that were gathered, summed over processes, and multiplied by experts, by type."""

    def __init__(self):
        super().__init__()
        self.gathered, self.summed, self.experts = Counter(), Counter(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        words = {"gather_base": self.gathered, "gather_into": self.gathered, "grouped_mm": self.experts}
        for word, counter in (words | {"allreduce": self.summed, "reduce_scatter": self.summed}).items():
            if word in function.__name__:
                largest = max((x for x in tree_leaves(args) if isinstance(x, torch.Tensor)), key=torch.numel)
                counter[largest.dtype] += largest.numel()
        return function(*args, **kwargs or {})


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def batch(rank=None):
    ids = torch.randint(3, language_models.VOCABULARY, (4, 12), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids if rank is None else ids[2 * rank : 2 * rank + 2]}


def step_of(engine, model, precision):
    """Takes a step of SGD, and requires the plain fp32 gradient of every parameter, and exact weights before it."""
    twin = copy.deepcopy(model)
    twin(**batch(), labels=batch()["input_ids"]).loss.backward()
    before = {name: parameter for name, parameter in twin.named_parameters() if parameter.requires_grad}
    strategy = strategy_of(model, engine=engine, precision=precision, optimizer="sgd")
    step = wb.Step(strategy.model, wb.losses.causal_lm(fast=False), scaler=strategy.scaler, micro_rows=1, fast=False)
    with strategy.autocast(), Traffic() as traffic:
        step.backward(batch(dist.get_rank()))
    with strategy.whole():
        if dist.get_rank() == 0:
            torch.testing.assert_close(dict(model.named_parameters()), dict(twin.named_parameters()), rtol=0, atol=0)
    strategy.update(1.0, strategy.gradient_norm(), 0)
    for name, tensor in strategy.state()[0].items():
        expected = before[name.removeprefix("model/")]
        assert tensor.dtype == torch.float32
        assert (expected - whole(tensor) - expected.grad).norm() < 0.05 * expected.grad.norm(), name
    return strategy, traffic


def full_training(engine, precision):
    model, dtype = language_models.build("mixtral", **WIDE, **ALL_EXPERTS), DTYPES[precision]
    size = model.num_parameters()
    _, traffic = step_of(engine, model, precision)
    assert set(traffic.experts) == {dtype} and set(traffic.summed) == {torch.float32}
    if engine != "ddp":
        assert traffic.gathered[dtype] > max(size, 10 * traffic.gathered[torch.float32])


def adapters(engine):
    """The first layer's input needs no gradient, and a unit has fp32 adapters beside its frozen bf16 weights."""
    model = language_models.adapt(language_models.build("llama", **WIDE | {"intermediate_size": 800}).bfloat16())
    strategy, _ = step_of(engine, model, "bf16")
    with Traffic() as traffic, strategy.whole(frozen=False):
        assert set(traffic.gathered) == {torch.float32}


def graph_holds_no_weights(engine):
    """What a forward pass has saved for backward, and autocast's cache, are smaller than a layer's weights."""
    model, casts = language_models.build("llama", **WIDE | {"intermediate_size": 800, "num_hidden_layers": 4}), []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if "_to_copy" in function.__name__ and result.numel() == 128 * 800:
                casts.append(torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage()))
            return result

    def total(model, micro):
        with Casts():
            logits = model(**micro).logits
        held.append(sum(not cast.expired() for cast in casts))
        return logits.float().sum()

    held, strategy = [], strategy_of(model, engine=engine, precision="bf16")
    with strategy.autocast():
        wb.Step(strategy.model, wb.Mean(total, lambda micro: 1)).backward(batch(0))
    assert held == [12] if engine == "ddp" else held[0] <= 3


@pytest.mark.parametrize("engine", ENGINES)
def test_weights_travel_in_half_precision_and_gradients_in_fp32(engine):
    cases = [partial(full_training, precision=precision) for precision in ("bf16", "fp16")]
    cases += [graph_holds_no_weights, *([] if engine == "ddp" else [adapters])]
    engines.import_deepspeed()
    engines.forked(2, lambda: [case(engine) for case in cases])


@pytest.mark.parametrize("transposed", [False, True])
def test_a_grouped_product_equals_a_linear_layer_for_each_group(transposed):
    from transformers.integrations import moe

    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(7, 8), (3, 16, 8), (7, 16)])
    sizes, grad_output = [3, 0, 4], torch.randn(7, 16)
    with torch.autocast("cpu", torch.bfloat16), autocast_experts():
        ends, stored = torch.tensor(sizes).cumsum(0).int(), weight.mT.contiguous() if transposed else weight
        found = moe._grouped_linear(x, stored, ends, bias=bias, is_transposed=transposed)
        expected = torch.cat(list(map(torch.nn.functional.linear, x.split(sizes), weight))).add_(bias)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, [x, weight, bias], grad_output.to(y)) for y in (found, expected))
    )
