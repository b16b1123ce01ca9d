"""Fused LoRA layers against PEFT's own."""

from collections import OrderedDict
from contextlib import nullcontext

import peft
import pytest
import torch
from torch import nn

from wholebatch.fast import lora
from wholebatch.swaps import swapped


def adapted(**options):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["layer"], init_lora_weights=False, **options)
    return peft.get_peft_model(nn.Sequential(OrderedDict(layer=nn.Linear(6, 8))), config).double()


def two_adapters():
    model = adapted()
    model.add_adapter("other", model.peft_config["default"])
    model.base_model.set_adapter(["default", "other"])
    return model.double()


def changed(change):
    model = adapted()
    change(model)
    return model


CASES = {
    "plain": (adapted, True),
    "dropout": (lambda: adapted(lora_dropout=0.5), True),
    "rank-stabilised": (lambda: adapted(use_rslora=True), True),
    "frozen A": (lambda: changed(lambda model: model.layer.lora_A.requires_grad_(False)), True),
    "trained bias": (lambda: adapted(bias="all"), False),
    "bias in B": (lambda: adapted(lora_bias=True), False),
    "dora": (lambda: adapted(use_dora=True), False),
    "two adapters": (two_adapters, False),
    "merged": (lambda: changed(lambda model: model.merge_adapter()), False),
    "disabled": (lambda: changed(lambda model: model.base_model.disable_adapter_layers()), False),
    "hooked": (lambda: changed(lambda m: m.layer.base_layer.register_forward_hook(lambda *a: 2 * a[2])), False),
}


@pytest.mark.parametrize("case", CASES)
def test_equals_peft(case):
    make, fuses = CASES[case]
    model, x = make(), torch.randn(5, 2, 6, dtype=torch.float64, requires_grad=True)
    inputs, results = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)], []
    for context in (nullcontext(), swapped(lora.find(model).apply(None, []))):
        torch.manual_seed(1)
        with context:
            output = model(x.transpose(0, 1))
        node = output.grad_fn.name()
        results.append([output, *torch.autograd.grad(output.mul_(2).sin().sum(), inputs, materialize_grads=True)])
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-12)
    assert ("Adapted" in node) == fuses
