"""Packs and their attention, for decoders and encoders."""

import itertools
import random

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from language_models import build, collate, error, examples, outcome, probe_of

from wholebatch.batching.memory import graph_bytes
from wholebatch.fast import attention, passes
from wholebatch.fast.packing import pack, packable
from wholebatch.fast.patch import Unsupported, rewritten
from wholebatch.fast.paths import Choice

BATCH = {key: value for key, value in collate(examples()).items() if key != "labels"}
ATTENDED = BATCH["attention_mask"].bool()


@given(st.lists(st.lists(st.integers(1, 2), max_size=9), min_size=1, max_size=8).filter(any), st.booleans())
def test_indices(rows, share):
    rows = [[3, 3, 3, *row] if row else row for row in rows]  # So rows with anything else in common have enough.
    batch = collate([{"input_ids": row, "labels": row} for row in rows])
    packed = pack(batch, share=share)
    ids, positions = packed.inputs["input_ids"][0], packed.inputs["position_ids"][0]
    prefixes = [tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)]
    distinct = {(tuple(row[:4]), tuple(row[:end])) for row in rows for end in range(1, len(row) + 1)}
    assert packed.size == len(distinct if share else prefixes)
    tokens = packed.where[batch["attention_mask"].bool()]
    assert ids[tokens].tolist() == [prefix[-1] for prefix in prefixes]
    assert positions[tokens].tolist() == [len(prefix) - 1 for prefix in prefixes]
    assert len(set(zip(tokens.tolist(), prefixes, strict=True))) == packed.size

    stored = torch.arange(packed.size)
    queries = stored.split(packed.bounds.queries.diff().tolist())
    keys = (stored if packed.keys is None else packed.keys).split(packed.bounds.keys.diff().tolist())
    for own, seen in zip(queries, keys, strict=True):
        assert len(own) and torch.equal(seen[-len(own) :], own) and ids[seen].tolist() in rows
    for skip in (False, True):
        groups = packed.grouping.on(torch.device("cpu"), skip)
        assert torch.equal(groups.queries[groups.homes], stored) and len(groups.keys) <= 1.25 * len(prefixes)
        assert skip or torch.equal(groups.queries, groups.keys)


def test_a_shared_prefix_is_queried_once():
    rows = [[7] * 20 + [token] * 5 for token in (1, 2, 3)]
    packed = pack(collate([{"input_ids": row, "labels": row} for row in rows]), share=True)
    assert len(packed.grouping.on(torch.device("cpu"), skip_prefixes=True).queries) == 20 + 3 * 5


def test_a_common_first_token_alone_is_not_shared():
    batch = collate([{"input_ids": row, "labels": row} for row in ([1, 5, 6], [1, 7], [1, 8, 9])])
    assert pack(batch, share=True).keys is None


@pytest.mark.parametrize(("mask", "expected"), [("110 011 000", True), ("101 111", False), ("00 00", False)])
def test_packable(mask, expected):
    assert packable(torch.tensor([[int(bit) for bit in row] for row in mask.split()])) == expected


def hidden(model, inputs):
    return model(**inputs).last_hidden_state


def verified(model, *more):
    return Choice(probe_of(model, BATCH), hidden, {"pack", *more}).on


def packed_hidden(model, on, inputs):
    mask = inputs["attention_mask"].bool()
    micro = passes.prepare(on, passes.Pass.of(inputs, mask, mask), "share" in on)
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
    monkeypatch.setattr(attention, "_TILE", 4)
    model = build(name, transformers.AutoModel, attn_implementation=implementation, **window)
    packing = verified(model, "share")
    got = outcome(model, score(packed_hidden(model, packing, BATCH)))
    assert error(got, outcome(model, score(hidden(model, BATCH)))) < 3e-5


@pytest.mark.parametrize(
    ("name", "implementation"),
    [*itertools.product(["llama", "llama4_text", "mistral", "gpt2"], ["sdpa", "eager"]), ("gemma2", "eager")],
)
def test_rows_that_query_only_after_their_prefix(monkeypatch, name, implementation):
    monkeypatch.setattr(attention, "_TILE", 4)
    model = build(name, transformers.AutoModel, attn_implementation=implementation)
    packing = verified(model, "share")
    for seed in range(4):
        generator = random.Random(seed)
        rows = [generator.choices(range(3, 64), k=24)]
        for _ in range(6):
            prefix = generator.choice(rows)[: generator.choice([5, 12, 20, 28])]
            rows.append(prefix + generator.choices(range(3, 64), k=generator.choice([1, 2, 9])))
        batch = collate([{"input_ids": row, "labels": row} for row in rows])
        del batch["labels"]
        weights = torch.randn(*batch["input_ids"].shape, 32) * batch["attention_mask"][..., None]
        got = outcome(model, (packed_hidden(model, packing, batch) * weights).square().sum())
        assert error(got, outcome(model, (hidden(model, batch) * weights).square().sum())) < 3e-5


def test_memory_under_a_window_is_linear_in_the_length(monkeypatch):
    monkeypatch.setattr(attention, "_TILE", 64)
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
