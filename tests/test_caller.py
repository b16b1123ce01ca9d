"""A step leaves the caller's process as it found it."""

import platform
import subprocess
import sys
import warnings

import language_models as lm
import pytest
import ranks
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import wholebatch as wb
from wholebatch.swaps import swapped

SQUARES = wb.Mean(lambda model, x: model(x).square().sum(), len)


def test_saved_tensor_hooks_see_every_pass():
    model, x, shapes = nn.Linear(3, 5), torch.randn(6, 3), []
    expected = torch.autograd.grad(model(x).square().sum() / 6, model.weight)[0]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or [-x.detach()], lambda x: -x[0]):
        wb.Step(model, SQUARES, micro_rows=2).backward(x)
    assert shapes.count((2, 5)) == 3
    torch.testing.assert_close(model.weight.grad, expected)


def test_a_callback_may_use_torch_func():
    def total(model, x):
        return model(x).sum() + torch.func.vmap(torch.func.jacrev(model))(x).square().sum()

    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(6, 3)
    expected = torch.autograd.grad(total(model, x) / 6, model[0].weight)[0]
    wb.Step(model, wb.Mean(total, len), micro_rows=2).backward(x)
    torch.testing.assert_close(model[0].weight.grad, expected)


def compiled_with_its_own_backend():
    graphs, model, x = [], nn.Sequential(nn.Linear(3, 5), nn.Tanh()), torch.randn(4, 3)
    wrapper = nn.parallel.DistributedDataParallel(model)
    wrapper = torch.compile(wrapper, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    before, expected = dict(vars(model)), torch.autograd.grad(model(x).square().sum() / 4, model[0].weight)[0]
    wb.Step(wrapper, SQUARES, micro_rows=2).backward(x)
    torch.testing.assert_close(model[0].weight.grad, expected)
    assert graphs and vars(model) == before


def test_a_compiled_ddp_model_keeps_its_options_and_is_not_changed():
    ranks.run(1, compiled_with_its_own_backend)


def test_attention_that_is_registered_after_a_step_is_used():
    model, batch, calls = lm.build("llama"), lm.collate(lm.examples()), []
    step, own = wb.Step(model, wb.losses.causal_lm(), micro_rows=7), ALL_ATTENTION_FUNCTIONS["sdpa"]
    step.backward(batch)
    with swapped([(transformers.AttentionInterface._global_mapping, "sdpa", own)]):
        transformers.AttentionInterface.register("sdpa", lambda *args, **kw: calls.append(1) or own(*args, **kw))
        model(**batch)
        assert len(calls) == 2
        step.backward(batch)
        assert len(calls) > 2


def test_registries_flags_and_filters_are_as_before():
    def state():
        tables = ALL_ATTENTION_FUNCTIONS, ALL_ATTENTION_FUNCTIONS._local_mapping, ALL_MASK_ATTENTION_FUNCTIONS
        code = vars(transformers.models.llama.modeling_llama), vars(F)
        hooks = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_")]
        flags = torch.is_grad_enabled(), torch.get_num_threads(), torch.backends.cuda.cudnn_sdp_enabled()
        copies = [dict(table) for table in (*tables, *code, *hooks) if hasattr(table, "items")]
        return copies, flags, list(warnings.filters), torch.get_rng_state().tolist()

    model, batch, objective = lm.adapt(lm.build("llama")), lm.collate(lm.examples()), wb.losses.causal_lm()
    before = state()
    step = wb.Step(model, objective, micro_rows=3)
    for call in (step.backward, step.evaluate, step.check):
        call(batch)
        assert state() == before


FREED = """
import psutil, torch, wholebatch as wb
wb.Step(torch.nn.Linear(1, 1), wb.Mean(lambda model, x: model(x).sum(), len)).backward(torch.ones(4, 1))
before = psutil.Process().memory_info().rss
torch.ones(25 << 20)
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc's allocator")
def test_a_large_tensor_that_is_freed_after_a_step_goes_back_to_the_system():
    assert int(subprocess.check_output([sys.executable, "-c", FREED])) < 20 << 20
