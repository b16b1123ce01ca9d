"""The rewrites of attention, norms, rotations and the last block, each against the unmodified model."""

import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import (
    KERNELS,
    adapt,
    build,
    collate,
    error,
    examples,
    outcome,
    paths,
    per_row_loss,
    probe_of,
    take_gradients,
)
from torch import nn
from transformers.models.llama import modeling_llama

import wholebatch as wb
from wholebatch.fast import gate, norm
from wholebatch.fast.cpu import blocks

ROUNDING = 3e-5


def run(model, rows, fast=True):
    step = wb.Step(model, wb.losses.causal_lm(fast=fast))
    return step.backward(collate(rows)).loss, take_gradients(model), paths(step)


def unsettled(model):
    """Norms start with weights of 1 or 0, which would hide a wrong use of them."""
    for name, parameter in model.named_parameters():
        if "norm" in name:
            nn.init.normal_(parameter, 0.5, 0.3)
    return model


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", KERNELS),
        ("gemma2", KERNELS - {"attention"}),  # It caps its scores.
        ("cohere", {"attention", "tail"}),  # Its rotation pairs neighbours.
        ("gpt2", {"attention", "tail"}),
        ("mixtral", KERNELS - {"tail"}),
        ("lfm2", {"attention", "rotary"}),
    ],
)
def test_which_models_get_them(name, expected):
    model = unsettled(build(name, output_router_logits=False))
    got = run(model, examples())
    assert got[2] & KERNELS == expected
    assert error(got, outcome(model, per_row_loss(model, examples()))) < ROUNDING


def graph_of(loss):
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.name() for node in seen}


@pytest.mark.parametrize(
    ("path", "node"),
    [("attention", "_Causal"), ("tail", "IndexCopy"), ("rotary", "_Rotation")],
)
def test_each_runs_only_when_allowed_and_leaves_nothing_behind(path, node):
    model, rotation = build("llama"), modeling_llama.apply_rotary_pos_emb
    for allowed in ({"pack", path}, {"pack"}):
        bound = wb.losses.causal_lm(fast=allowed).bind(probe_of(model, batch := collate(examples())))
        nodes = graph_of(bound.total(model, bound.specs[""].prepare(batch)))
        assert any(name.startswith(node) for name in nodes) == (path in allowed)
    assert modeling_llama.apply_rotary_pos_emb is rotation
    assert not any("forward" in vars(module) for module in model.modules())


@settings(max_examples=25)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=4), st.integers(0, 150), st.sampled_from([1, 3]))
def test_blocks_equal_causal_attention(lengths, start, stacked):
    lengths.sort(reverse=True)
    start %= lengths[0]
    torch.manual_seed(0)
    shapes = [(len(lengths), lengths[0], heads, 4) for heads in (2 * stacked, 2, 2)]
    states = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    columns = torch.arange(lengths[0])
    read = torch.randn(shapes[0]) * ((start <= columns) & (columns < torch.tensor(lengths)[:, None]))[..., None, None]
    own = F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in states), is_causal=True, scale=0.3, enable_gqa=True
    )
    expected = (own.transpose(1, 2) * read)[:, start:]
    got = blocks.attention(states[0][:, start:], *states[1:], 0.3, lengths) * read[:, start:]
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got.sum(), states), torch.autograd.grad(expected.sum(), states))


@pytest.mark.parametrize("lora", [False, True])
def test_long_prefixes_some_of_them_nested_or_whole_rows(lora):
    generator = random.Random(0)

    def text(length):
        return generator.choices(range(3, 64), k=length)

    system, question = text(70), text(75)
    rows = [system + text(n) for n in (90, 3, 80, 40)] + [system + question + text(n) for n in (9, 20)]
    rows = [{"input_ids": row, "labels": [-100] * 60 + row[60:]} for row in [*rows, rows[0], system, text(100)]]
    model = unsettled(build("llama", max_position_embeddings=256))
    model = adapt(model) if lora else model
    got = run(model, rows)
    assert got[2] >= KERNELS | {"share"}
    assert error(got, outcome(model, per_row_loss(model, rows))) < ROUNDING


class OutsideRMSNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class SquaredRMSNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) * self.weight


class GatedRMSNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x, gate):
        return super().forward(x) * gate


@pytest.mark.parametrize("kind", [OutsideRMSNorm, SquaredRMSNorm, GatedRMSNorm])
def test_norm_of_another_form_is_left_alone(kind):
    assert norm._form(modeling_llama.LlamaRMSNorm(8)) == (1e-6, 0) and not norm._form(kind(8))


def test_block_that_is_not_the_last_to_run_is_not_skipped():
    model = build("llama")
    first, second = model.model.layers
    first.mlp = second.mlp  # One block serves both layers.
    got = run(model, examples())
    assert "tail" not in got[2] and "pack" in got[2]
    assert error(got, outcome(model, per_row_loss(model, examples()))) < ROUNDING


@pytest.mark.parametrize(
    ("formula", "kind"),
    [
        (lambda self, gated, up: self.down_proj(F.silu(gated) * up), "silu"),
        (lambda self, gated, up: self.down_proj(F.gelu(gated, approximate="tanh") * up), "tanh"),
        (lambda self, gated, up: self.down_proj(F.silu(up) * gated), None),
        (lambda self, gated, up: self.down_proj(F.silu(gated.clamp(max=500)) * up), None),
        (lambda self, gated, up: self.down_proj(F.silu(gated) * up) * 1.01, None),
    ],
)
def test_only_a_plain_gated_block_is_taken_for_one(formula, kind):
    class Block(modeling_llama.LlamaMLP):
        def forward(self, x):
            return formula(self, self.gate_proj(x), self.up_proj(x))

    assert gate._kind(Block(build("llama").config)) == kind
