"""The trials must refuse what a comparison of small outputs on short rows would let through."""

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
    per_row_loss,
    probe_of,
    stepped,
    take_gradients,
)

import wholebatch as wb
from wholebatch.fast import attention, head, lora, recurrent, rotary
from wholebatch.fast.cpu import blocks
from wholebatch.fast.paths import PATHS, Choice

ROUNDING = 3e-5
ROWS = examples()


def chosen(model):
    return Choice(probe_of(model, collate(ROWS)), lambda model, x: model(**x, use_cache=False).logits, {"pack"})


def paths(model):
    with notices() as said:
        return stepped(model, collate(ROWS))[2], said


def test_leak_whose_weights_are_still_zero(monkeypatch):
    monkeypatch.setattr(recurrent, "mixers", lambda model: [])  # As a convolution that is not known.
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
    assert chosen(model.bfloat16()).on["pack"].first_position == 0


def test_soft_cap_far_above_the_logits():
    model, batch = build("gemma2", final_logit_softcapping=300.0, initializer_range=0.02), collate(ROWS)
    step = wb.Step(model, wb.losses.causal_lm())
    step.evaluate(batch)
    model.model.norm.weight.data += 2000  # as if training had made the logits large
    expected = outcome(model, model(**batch).loss)
    got = step.backward(batch).loss, {name: parameter.grad for name, parameter in model.named_parameters()}
    assert error(got, expected) < ROUNDING and step.optimizations["head"] == "on"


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


def young_adapter():
    """As PEFT starts one, with B at zero."""
    model = adapt(build("llama"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.zeros_(parameter)
    return model


def require_only_off(model, *names):
    expected = outcome(model, per_row_loss(model, ROWS))
    step = wb.Step(model, wb.losses.causal_lm())
    with notices():
        assert error((step.backward(collate(ROWS)).loss, take_gradients(model)), expected) < ROUNDING
    off = {name: why for name, why in step.optimizations.items() if name in PATHS and why != "on"}
    assert off.keys() - {"norm", "gate"} == set(names) and "would change" in off[names[0]]


def test_a_fused_lora_whose_scale_is_too_large(monkeypatch):
    own = lora._Adapted.apply
    monkeypatch.setattr(lora._Adapted, "apply", lambda *args: own(*args[:6], 100 * args[6], args[7]))
    require_only_off(young_adapter(), "lora")


@pytest.mark.parametrize(
    ("function", "argument", "off"),
    [
        (lora._Adapted, 0, ["lora"]),
        (lora._Adapted, 4, ["lora"]),
        (lora._Adapted, 5, ["lora"]),
        (rotary._Rotation, 0, ["rotary"]),
        (head._LinearLogprobs, 0, ["head"]),
        (head._LinearLogprobs, 1, ["head"]),
        (blocks._Causal, 1, ["attention"]),
        (attention._Repeated, 0, ["pack", "share", "attention", "tail"]),
    ],
)
def test_a_path_whose_backward_alone_is_wrong(monkeypatch, function, argument, off):
    def backward(*args, own=function.backward):
        return tuple(1.1 * x if at == argument and x is not None else x for at, x in enumerate(own(*args)))

    monkeypatch.setattr(function, "backward", staticmethod(backward))
    require_only_off(young_adapter(), *off)


def test_a_use_of_padding_whose_weight_is_still_zero():
    model = build("llama")
    model.gain = torch.nn.Parameter(torch.zeros(()))
    model.model.norm.register_forward_hook(lambda module, args, x: x + 100 * model.gain * x.mean(1, keepdim=True))
    assert not paths(model)[0] & {"trim", "pack"}


@pytest.mark.parametrize(("name", "off"), [("model.norm", {"trim", "pack"}), ("lm_head", {"head"})])
def test_what_a_model_does_only_in_training_mode(name, off):
    model = build("llama", attention_dropout=1e-12)  # That layer must be left out of the trial's training mode.
    model.get_submodule(name).register_forward_hook(lambda module, args, x: x + module.training * x.mean(1, True))
    expected = outcome(model, model(**collate(ROWS)).loss)
    with notices():
        got = stepped(model, collate(ROWS), micro_rows=2)
    assert error(got, expected) < ROUNDING and not got[2] & off


def test_the_trials_leave_weights_gradients_and_generators_alone():
    model, reached = young_adapter(), []
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.register_hook(reached.append)

    def state():
        return [(p.tolist(), p._version, p.grad) for p in model.parameters()], torch.get_rng_state().tolist()

    before = state()
    assert wb.losses.causal_lm().bind(probe_of(model, collate(ROWS))).optimizations["lora"] == "on"
    assert state() == before and not reached


def test_each_path_that_is_off_says_why():
    step = wb.Step(build("bamba"), wb.losses.causal_lm(fast=PATHS.keys() - {"head"}))
    with notices():
        step.evaluate(collate(ROWS))
    reasons = {"trim": "on", "pack": "outside attention", "share": "not packed", "head": "fast=", "gate": "GPU"}
    assert all(words in step.optimizations[name] for name, words in reasons.items())
