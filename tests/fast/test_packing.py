"""Packs and their attention, for decoders and encoders."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from language_models import build, collate, error, examples, outcome, probe_of

from wholebatch.batching.memory import graph_bytes
from wholebatch.batching.tree import Branch, Cut
from wholebatch.fast import masks, passes
from wholebatch.fast.groups import grouped
from wholebatch.fast.packing import Layout, pack, packable
from wholebatch.fast.patch import Unsupported, rewritten
from wholebatch.fast.paths import Choice

BATCH = {key: value for key, value in collate(examples()).items() if key != "labels"}
ATTENDED = BATCH["attention_mask"].bool()


@given(st.lists(st.lists(st.integers(1, 2), max_size=9), min_size=1, max_size=8).filter(any), st.booleans())
def test_indices(rows, left):
    batch = collate([{"input_ids": row, "labels": row} for row in rows], left=left)
    packed, mask = pack(batch), batch["attention_mask"].bool()
    assert packed.where[mask].tolist() == list(range(packed.size))
    assert torch.equal(packed.inputs["input_ids"][0], batch["input_ids"][mask])
    assert torch.equal(packed.inputs["position_ids"][0], mask.nonzero()[:, 1])
    assert packed.bounds.queries.diff().tolist() == [len(row) for row in rows if row]


def test_a_shared_prefix_is_queried_once():
    layout = Layout(Cut([Branch(0, 25), Branch(20, 25), Branch(20, 25)]))
    assert len(grouped(layout, torch.device("cpu"), skip_prefixes=True).queries) == 20 + 3 * 5


@pytest.mark.parametrize(("mask", "expected"), [("110 011 000", True), ("101 111", False)])
def test_packable(mask, expected):
    assert packable(torch.tensor([[int(bit) for bit in row] for row in mask.split()])) == expected


def hidden(model, inputs):
    return model(**inputs).last_hidden_state


def verified(model, *more):
    return Choice(probe_of(model, BATCH), hidden, {"pack", *more}).on


def packed_hidden(model, on, inputs):
    mask = inputs["attention_mask"].bool()
    micro = passes.prepare(on, passes.Pass.of(inputs, mask, mask))
    with rewritten(model, passes.apply(on, micro)):
        return micro.pack.unpack(hidden(model, micro.inputs))


def score(states):
    weights = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    return (states.float() * weights)[ATTENDED].square().sum()


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(("name", "first_position"), [("bert", None), ("roberta", 1), ("modernbert", None)])
def test_encoders(name, first_position, implementation):
    model = build(name, transformers.AutoModel, attn_implementation=implementation)
    inputs = BATCH | ({"token_type_ids": BATCH["input_ids"] % 2} if name == "bert" else {})
    packing = verified(model, "share")
    assert (packing["pack"].first_position, "share" in packing) == (first_position, False)
    got = outcome(model, score(packed_hidden(model, packing, inputs)))
    assert error(got, outcome(model, score(hidden(model, inputs)))) < 3e-5


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_changed_token_moves_only_its_own_row(implementation):
    model = build("llama", transformers.AutoModel, attn_implementation=implementation)
    packing, changed = verified(model), BATCH | {"input_ids": BATCH["input_ids"].clone()}
    changed["input_ids"][0, 10] += 1
    moved = (packed_hidden(model, packing, BATCH) != packed_hidden(model, packing, changed)).any(-1) & ATTENDED
    assert moved.nonzero().tolist() == [[0, column] for column in range(10, 30)]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("name", "window"), [("mistral", {"sliding_window": 6}), ("modernbert", {"local_attention": 10})]
)
def test_long_rows_under_a_window_attend_in_tiles(monkeypatch, name, window, implementation):
    monkeypatch.setattr(masks, "_TILE", 4)
    model = build(name, transformers.AutoModel, attn_implementation=implementation, **window)
    packing = verified(model, "share")
    got = outcome(model, score(packed_hidden(model, packing, BATCH)))
    assert error(got, outcome(model, score(hidden(model, BATCH)))) < 3e-5


def test_memory_under_a_window_is_linear_in_the_length(monkeypatch):
    monkeypatch.setattr(masks, "_TILE", 64)
    model, sizes = build("mistral", transformers.AutoModel), []
    packing = verified(model)
    for length in (1000, 4000):
        ids = torch.ones(1, length, dtype=torch.long)
        with graph_bytes(model) as saved:
            states = packed_hidden(model, packing, {"input_ids": ids, "attention_mask": ids})
        sizes.append(sum(saved.values()))
        del states
    assert sizes[1] < 4.1 * sizes[0]


def test_a_kernel_that_would_not_run_is_not_listed():
    assert verified(build("llama", transformers.AutoModel).bfloat16(), "attention").keys() == {"pack"}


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
