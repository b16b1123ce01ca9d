"""Packs and their attention, for decoders and encoders."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from language_models import build, collate, error, examples, outcome, probe_of
from torch.nn.attention import varlen

from wholebatch.fast.packing import pack, packable
from wholebatch.fast.patch import Unsupported, rewritten
from wholebatch.fast.verify import Verifier

BATCH = {key: value for key, value in collate(examples()).items() if key != "labels"}
ATTENDED = BATCH["attention_mask"].bool()


@given(st.lists(st.lists(st.integers(1, 2), max_size=9), min_size=1, max_size=8).filter(any), st.booleans())
def test_indices(rows, share):
    batch = collate([{"input_ids": row, "labels": row} for row in rows])
    packed = pack(batch, share=share)
    ids, positions = packed.inputs["input_ids"][0], packed.inputs["position_ids"][0]
    prefixes = [tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)]
    assert len(ids) == len(set(prefixes) if share else prefixes)
    assert ids[packed.tokens].tolist() == [prefix[-1] for prefix in prefixes]
    assert positions[packed.tokens].tolist() == [len(prefix) - 1 for prefix in prefixes]
    assert len(set(zip(packed.tokens.tolist(), prefixes, strict=True))) == len(ids)
    assert torch.equal(packed.where[batch["attention_mask"].bool()], packed.tokens)
    assert packed.tokens[packed.firsts].tolist() == packed.slots[packed.homes].tolist() == list(range(len(ids)))
    assert packed.bounds.diff().tolist() == [len(row) for row in rows if row]
    assert len(packed.slots) <= 1.25 * len(prefixes)


@pytest.mark.parametrize(("mask", "expected"), [("110 011 000", True), ("101 111", False), ("00 00", False)])
def test_packable(mask, expected):
    assert packable(torch.tensor([[int(bit) for bit in row] for row in mask.split()])) == expected


def hidden(model, inputs):
    return model(**inputs).last_hidden_state


def verified(model, **wanted):
    return Verifier(probe_of(model, BATCH), hidden).packing(**wanted)


def packed_hidden(model, packing, inputs):
    packed = packing.pack(inputs)
    with rewritten(model, packing.swaps(packed)):
        return packed.unpack(hidden(model, packed.inputs))


def score(states):
    weights = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    return (states.float() * weights)[ATTENDED].square().sum()


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(("name", "first_position"), [("bert", None), ("roberta", 1), ("modernbert", None)])
def test_encoders(name, first_position, implementation):
    model = build(name, transformers.AutoModel, attn_implementation=implementation)
    inputs = BATCH | ({"token_type_ids": BATCH["input_ids"] % 2} if name == "bert" else {})
    packing = verified(model, share=True)
    assert (packing.first_position, packing.share) == (first_position, False)
    got = outcome(model, score(packed_hidden(model, packing, inputs)))
    assert error(got, outcome(model, score(hidden(model, inputs)))) < 3e-5


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_changed_token_moves_only_its_own_row(implementation):
    model = build("llama", transformers.AutoModel, attn_implementation=implementation)
    packing, changed = verified(model), BATCH | {"input_ids": BATCH["input_ids"].clone()}
    changed["input_ids"][0, 10] += 1
    moved = (packed_hidden(model, packing, BATCH) != packed_hidden(model, packing, changed)).any(-1) & ATTENDED
    assert moved.nonzero().tolist() == [[0, column] for column in range(10, 30)]


@pytest.mark.parametrize(("name", "layers"), [("llama", 2), ("bert", 2), ("mistral", 0), ("gemma2", 0)])
def test_arguments_of_the_variable_length_kernel(monkeypatch, name, layers):
    """The kernel needs CUDA, so a loop with its signature stands in. Windows and soft caps must not reach it."""
    calls = []

    def kernel(query, key, value, bounds, key_bounds, longest, key_longest, *, scale, window_size):
        calls.append(longest)
        assert bounds.dtype == torch.int32 and query.shape == key.shape and longest == bounds.diff().max()
        rows = zip(*(x.transpose(0, 1).split(bounds.diff().tolist(), 1) for x in (query, key, value)), strict=True)
        outputs = [F.scaled_dot_product_attention(*row, scale=scale, is_causal=window_size == (-1, 0)) for row in rows]
        return torch.cat(outputs, 1).transpose(0, 1)

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    model = build(name, transformers.AutoModel)
    exact = hidden(model, BATCH)[ATTENDED]
    with torch.autocast("cpu", torch.float16):
        packing = verified(model, share=True, kernel=True)
        calls.clear()
        got, own = packed_hidden(model, packing, BATCH)[ATTENDED], hidden(model, BATCH)[ATTENDED]
    assert packing.kernel == "varlen" and calls == [30] * layers
    assert (got - exact).norm() < 2 * (own - exact).norm()


def test_kernel_that_fails_its_trial_is_not_used():
    assert verified(build("llama", transformers.AutoModel).bfloat16(), kernel=True).kernel is None


def test_unknown_checkpointing_fails_instead_of_mixing_rows():
    model = build("llama", transformers.AutoModel)
    packing, layer = verified(model), model.layers[0]
    inner = layer.forward
    layer.forward = lambda *args, **kwargs: torch.utils.checkpoint.checkpoint(
        inner, *args, use_reentrant=False, **kwargs
    )
    loss = score(packed_hidden(model, packing, BATCH))
    with pytest.raises(Unsupported, match="checkpointing"):
        loss.backward()
