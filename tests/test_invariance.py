"""Layers whose result goes by the pass that a row is in, against one plain pass over the global batch."""

import copy
from functools import partial

import language_models as lm
import pytest
import ranks
import torch
import torch.nn.functional as F
import toys
import transformers
from transformers.integrations.neftune import activate_neftune

import wholebatch as wb
from wholebatch.invariance import Hazards

ROUNDING = 3e-5
ROWS = lm.examples()
LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 20, "factor": 2.0}
ROPES = {
    "dynamic": {"max_position_embeddings": 20, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "longrope": {"rope_parameters": {"rope_type": "longrope", **LONGROPE}},
}


def targets(micro):
    return (micro["labels"][:, 1:] != -100).sum()


def total(model, micro):
    logits = model(micro["input_ids"], micro["attention_mask"], use_cache=False).logits[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), micro["labels"][:, 1:].flatten(), reduction="sum")


def tokens(rows, **options):
    return {key: value for key, value in lm.collate(rows, **options).items() if key != "labels"}


def with_positions(rows):
    batch = lm.collate(rows)
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1)}


def encode(model, micro):
    return (model(**micro, use_cache=False).last_hidden_state * micro["attention_mask"][..., None]).sum(1)


def contrast(model, queries, documents):
    vectors = [F.normalize(encode(model, tokens(rows))) for rows in (queries, documents)]
    return F.cross_entropy(20 * vectors[0] @ vectors[1].T, torch.arange(len(queries)))


def own(rows):
    """The last process has no rows of a batch of three."""
    rank, size = toys.place()
    return rows[rank::size] if len(rows) > 3 or size == 1 else [] if rank else rows


def rotary_errors(kind):
    """Over several steps, since dynamic frequencies remember the longest pass."""
    errors = []
    for objective, collate in [
        (wb.losses.causal_lm(), lm.collate),
        (wb.losses.causal_lm(), with_positions),
        (wb.Mean(total, targets), lm.collate),
    ]:
        twin = copy.deepcopy(model := lm.build("llama", **ROPES[kind]))
        step = wb.Step(model, objective, micro_rows=2)
        for rows in (ROWS[:3], ROWS[1:], [ROWS[1], ROWS[3], ROWS[4]], ROWS[3:]):
            got = step.backward(wb.Rows(own(rows), collate)).loss, lm.take_gradients(model)
            errors.append(lm.error(got, lm.outcome(twin, twin(**collate(rows), use_cache=False).loss)))
        errors.append(step.check(wb.Rows(own(ROWS), collate)).error)
        assert "pack" in lm.paths(step) or isinstance(objective, wb.Mean)

    twin = copy.deepcopy(model := lm.build("llama", transformers.AutoModel, **ROPES[kind]))
    step = wb.Step(model, wb.losses.info_nce(encode), micro_rows=1, memory=1)
    for queries, documents in ((ROWS[:4], ROWS[3:]), (ROWS[3:], ROWS[:4])):
        batch = {"query": wb.Rows(own(queries), tokens), "positive": wb.Rows(own(documents), tokens)}
        got = step.backward(batch).loss, lm.take_gradients(model)
        errors += [lm.error(got, lm.outcome(twin, contrast(twin, queries, documents))), step.check(batch).error]
    assert "trim" in lm.paths(step)
    return errors


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("kind", ROPES)
def test_rotary_frequencies_are_those_of_the_global_batch(kind, processes):
    for errors in ranks.run(processes, rotary_errors, kind):
        assert max(errors) < ROUNDING


def test_check_finds_frequencies_that_go_by_the_pass(monkeypatch):
    step = wb.Step(lm.build("llama", **ROPES["longrope"]), wb.losses.causal_lm(), micro_rows=2)
    monkeypatch.setattr(Hazards, "as_wide_as", lambda *args: [])
    assert not step.check(lm.collate(ROWS)).ok


def largest_noise(objective, micro_rows, collate=lm.collate):
    model, seen = lm.build("llama"), []
    activate_neftune(model, 5)
    step = wb.Step(model, objective, micro_rows=micro_rows)
    embedding = model.get_input_embeddings()
    embedding.register_forward_hook(lambda layer, args, x: seen.append((x - layer.weight[args[0]]).abs().max().item()))
    step.backward(wb.Rows(own(lm.examples([16] + [10, 12] * 15 + [12])), collate))
    assert embedding.neftune_noise_alpha == 5
    return [noise for noise in seen if noise]


def noises():
    objectives = [wb.losses.causal_lm(), wb.Mean(total, targets)]
    return [noise for objective in objectives for rows in (3, 32) for noise in largest_noise(objective, rows)]


def test_neftune_has_the_noise_of_the_global_batch_in_every_pass():
    for found in [noises(), *ranks.run(2, noises)]:
        assert len(found) > 10 and found == pytest.approx([5 / (16 * 32) ** 0.5] * len(found), rel=0.02)


def test_neftune_on_flattened_rows_goes_by_all_their_tokens():
    found = largest_noise(wb.losses.causal_lm(), 8, transformers.DataCollatorWithFlattening())
    assert len(found) >= 4 and found == pytest.approx([5 / (358 * 32) ** 0.5] * len(found), rel=0.02)


@pytest.mark.parametrize("objective", [wb.losses.causal_lm(), wb.Mean(total, targets)], ids=["causal_lm", "mean"])
@pytest.mark.parametrize("name", ["gemma4_text", "gemma3n_text"])
def test_shared_keys_and_values_keep_their_gradient_under_reentrant_checkpointing(monkeypatch, name, objective):
    sizes = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    sizes |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4, "initializer_range": 0.02}
    sizes |= {"global_head_dim": 8} if name == "gemma4_text" else {"laurel_rank": 2}
    config = transformers.AutoConfig.for_model(name, **lm.CONFIGS["mistral"] | sizes)
    model, batch = transformers.AutoModelForCausalLM.from_config(config).train(), lm.collate(ROWS)
    expected = lm.outcome(model, model(**batch, use_cache=False).loss)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    step = wb.Step(model, objective, micro_rows=4)
    with lm.notices():
        assert lm.error((step.backward(batch).loss, lm.take_gradients(model)), expected) < 1e-4
    assert lm.error(lm.outcome(model, model(**batch, use_cache=False).loss), expected) > 0.1  # It is left as it was.
    assert step.check(batch).ok
    monkeypatch.setattr(Hazards, "without_reentry", lambda self: [])
    assert not step.check(batch).ok


def labelled_padding(rows, **options):
    batch = lm.collate(rows, **options)
    return batch | {"labels": batch["input_ids"]}


def mixing():
    model = lm.build("llama")
    model.model.norm.register_forward_hook(lambda module, args, x: x + x.mean(1, keepdim=True))
    return model


def mean_of_all(model, micro):
    states = model(**micro).last_hidden_state
    return states.mean(1) if model.training else states[:, 0]


@pytest.mark.parametrize(
    ("make", "encoder", "collate", "cause"),
    [
        (partial(lm.build, "llama"), None, labelled_padding, "padding has labels"),
        (partial(lm.build, "gpt2", transformers.AutoModel), encode, partial(tokens, left=True), "Pad on the right"),
    ],
)
def test_rows_whose_padding_matters_are_refused_unless_it_is_fixed(make, encoder, collate, cause):
    def batch(collate):
        rows = wb.Rows(ROWS, collate)
        return {"query": rows, "positive": wb.Rows(ROWS[::-1], collate)} if encoder else rows

    def fixed(rows):
        return collate(rows, extra=30 - max(len(row["labels"]) for row in rows))

    model, objective = make(), wb.losses.info_nce(encoder) if encoder else wb.losses.causal_lm()
    for fast in (False, True):
        step = wb.Step(model, objective, micro_rows=3, fast=fast)
        with lm.notices(), pytest.raises(ValueError, match=cause):
            step.backward(batch(collate))
    with lm.notices():
        got = step.backward(batch(fixed)).loss, lm.take_gradients(model)
        assert lm.error(got, lm.stepped(model, batch(collate), objective, fast=False, micro_rows=7)) < 1e-4


@pytest.mark.parametrize("encoder", [None, mean_of_all])
def test_rows_run_alone_where_any_padding_changes_the_result(encoder):
    model = lm.build("bert", transformers.AutoModel) if encoder else mixing()
    objective = wb.losses.info_nce(encoder) if encoder else wb.losses.causal_lm()
    pairs = {"query": wb.Rows(ROWS, tokens), "positive": wb.Rows(ROWS[::-1], tokens)}
    batch = pairs if encoder else wb.Rows(ROWS, lm.collate)
    with lm.notices():
        alone = lm.stepped(model, batch, objective, fast=False, micro_rows=1)
        for fast in (False, True):
            assert lm.error(lm.stepped(model, batch, objective, fast=fast, micro_rows=3), alone) < 1e-4


def test_an_encoder_that_pools_the_last_column_takes_rows_padded_on_the_left():
    model = lm.build("llama", transformers.AutoModel)
    objective = wb.losses.info_nce(lambda model, micro: model(**micro).last_hidden_state[:, -1])
    batch = {
        name: wb.Rows(rows, partial(tokens, left=True)) for name, rows in [("query", ROWS), ("positive", ROWS[::-1])]
    }
    with lm.notices():
        cut, whole = (lm.stepped(model, batch, objective, micro_rows=rows) for rows in (2, 7))
    assert lm.error(cut, whole) < 1e-4
