"""The trials must refuse what a comparison of small outputs on short rows would let through."""

import math

import pytest
import torch
from language_models import (
    FAST,
    PADDED,
    adapt,
    build,
    collate,
    error,
    examples,
    notices,
    outcome,
    probe_of,
    shapes,
    stepped,
)

import wholebatch as wb
from wholebatch.fast.verify import Verifier

ROUNDING = 3e-5
ROWS = examples()


def verifier(model):
    probe = probe_of(model, collate(ROWS))
    return Verifier(probe, lambda model, inputs: model(**inputs, use_cache=False).logits)


def paths(model):
    with notices() as said:
        return stepped(model, collate(ROWS))[2], said


def test_leak_whose_weights_are_still_zero():
    model = build("lfm2")
    torch.nn.init.zeros_(model.model.layers[0].conv.conv.weight)
    found, said = paths(model)
    assert found == PADDED and "outside attention" in said[0]


def test_ignored_positions_that_bf16_would_hide():
    model = build("blenderbot-small", dropout=0.0)
    model.model.decoder.embed_positions.weight.data *= 1e-2
    found, said = paths(model.bfloat16())
    assert found == PADDED and "ignores position_ids" in said[0]


def test_numbering_that_bf16_would_hide():
    model = build("opt")
    model.model.decoder.embed_positions.weight.data *= 2e-2
    assert verifier(model.bfloat16()).packing().first_position == 0


def test_soft_cap_far_above_the_logits():
    model, batch = build("gemma2", final_logit_softcapping=300.0, initializer_range=0.02), collate(ROWS)
    step = wb.Step(model, wb.losses.causal_lm())
    step.evaluate(batch)
    model.model.norm.weight.data += 2000  # as if training had made the logits large
    expected = outcome(model, model(**batch).loss)
    got = step.backward(batch).loss, {name: parameter.grad for name, parameter in model.named_parameters()}
    assert error(got, expected) < ROUNDING and all(step.optimizations[name] == "on" for name in FAST)


def test_logits_combined_with_a_tensor():
    model = build("llama")
    model.shift = torch.nn.Parameter(torch.zeros(model.config.vocab_size))
    model.lm_head.register_forward_hook(lambda module, args, logits: logits + model.shift)
    expected = outcome(model, model(**collate(ROWS)).loss)
    with notices() as said:
        got = stepped(model, collate(ROWS))
    assert error(got, expected) < ROUNDING
    assert got[2] == FAST - {"head"} and len(said) == 1 and "full logits" in said[0]


def test_head_that_mixes_positions():
    class Mixing(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden.cumsum(1))

    model = build("llama")
    model.lm_head = Mixing(32, model.config.vocab_size)
    found, said = paths(model)
    assert found == {"trim"} and len(said) == 1 and "each position alone" in said[0]


def test_tokens_that_see_later_ones_are_not_shared():
    assert paths(build("llama", is_causal=False))[0] == FAST - {"share"}


def test_adapter_that_a_token_switches_on():
    found, said = paths(adapt(build("llama"), ["q_proj"], alora_invocation_tokens=[60]))
    assert "pack" not in found and "alora_invocation_tokens" in said[0]


LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 20, "factor": 2.0}
ROPES = {
    "dynamic": {"max_position_embeddings": 20, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "longrope": {"rope_parameters": {"rope_type": "longrope", **LONGROPE}},
}


@pytest.mark.parametrize("kind", ROPES)
def test_rotary_frequencies_that_depend_on_length(kind):
    assert verifier(build("llama", **ROPES[kind])).longest() == 20
    for rows, widths in ((ROWS, [30] * 4), ([row for row in ROWS if len(row["labels"]) <= 20], [15, 19])):
        model = build("llama", **ROPES[kind])
        with notices() as said, shapes(model) as passes:
            got = stepped(model, collate(rows), micro_rows=2)
        assert error(got, outcome(model, model(**collate(rows)).loss)) < ROUNDING
        assert sorted(width for _, width in passes) == widths
        assert len(said) == (rows is ROWS)


def test_fixed_rotary_scaling_has_no_limit():
    assert verifier(build("llama", rope_parameters={"rope_type": "linear", "factor": 2.0})).longest() == math.inf
