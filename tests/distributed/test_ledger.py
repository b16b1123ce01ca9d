"""FSDP2's shards against what autograd delivered."""

import random
import warnings
from unittest import mock

import pytest
import torch
import toys
from distributed import engines
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import wholebatch as wb
from wholebatch.distributed import fsdp, fsdp_versions


def stepped(engine, times=1, **options):
    model = toys.Tagger().float()
    model.spare = nn.Parameter(torch.ones(4, 4))
    step = wb.Step(engines.under(engine, model, **options).model, toys.tagging(), micro_rows=2)
    for _ in range(times):
        step.backward(toys.collate(toys.examples(random.Random(toys.place()[0]), 5)))
    return model


def losing(root, own=fsdp_versions.forget_passes):
    own(root)
    for group in fsdp_versions.groups_of(root):
        group.fsdp_params[0].sharded_param.grad = None


def on_a_newer_torch(engine):
    assert stepped(engine).spare.grad is None
    with mock.patch.object(fsdp_versions, "_FIRST_UNTESTED", "2.0"), warnings.catch_warnings():
        warnings.simplefilter("error", wb.Notice)
        assert stepped(engine, times=2).spare.grad is None
        stepped(engine, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        averaged = mock.patch.dict(fsdp._SUM_EVERY_PASS, gradient_divide_factor=2.0)
        for fault in (mock.patch.object(fsdp_versions, "forget_passes", losing), averaged):
            with fault, pytest.raises(RuntimeError, match="did not keep the gradient"):
                stepped(engine)


@pytest.mark.parametrize("engine", ["fsdp", "fsdp-2x2"])
def test_the_first_step_on_an_untested_torch_verifies_itself(engine):
    engines.run(engine, on_a_newer_torch)
