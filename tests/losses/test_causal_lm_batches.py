"""What `causal_lm()` makes of padding, labels, positions and other keys."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from language_models import (
    FAST,
    VOCABULARY,
    build,
    collate,
    error,
    examples,
    notices,
    outcome,
    per_row_loss,
    shapes,
    stepped,
    take_gradients,
)

import wholebatch as wb

ROUNDING = 3e-5
ROWS = examples()


def compare(model, batch, reference=None, **options):
    """Requires the model's own loss on the whole batch, and returns the shapes of the passes and the notices."""
    expected = outcome(model, model(**(reference or batch), use_cache=False).loss)
    with notices() as said, shapes(model) as passes:
        got = stepped(model, batch, **options)
    assert error(got, expected) < ROUNDING
    return passes, said


@pytest.mark.parametrize("name", ["gpt2", "opt", "mistral"])
@pytest.mark.parametrize("positions", [False, True])
def test_left_padding_keeps_the_models_positions(name, positions):
    batch = collate(ROWS, left=True)
    if positions:
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    passes, said = compare(build(name), batch, micro_rows=4)
    assert [rows for rows, _ in passes] == [1, 1]
    assert not said


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("micro_rows", [1, 3, 7])
def test_rows_padded_on_the_left_have_their_own_positions_and_targets(micro_rows, fast):
    model, rows = build("gpt2"), [row | {"labels": row["input_ids"]} for row in ROWS]
    step = wb.Step(model, wb.losses.causal_lm(), micro_rows=micro_rows, fast=fast)
    batch = wb.Rows(rows, partial(collate, left=True))
    with notices():
        got = step.backward(batch).loss, take_gradients(model)
    assert error(got, outcome(model, per_row_loss(model, rows))) < ROUNDING and step.check(batch).ok


@pytest.mark.parametrize("left", [False, True])
def test_labels_on_padding_keep_it(left):
    batch = collate(ROWS, left=left, extra=2)
    batch["labels"] = batch["input_ids"]
    passes, said = compare(build("llama", attn_implementation="eager"), batch, micro_rows=4)
    assert passes == [(4, 32), (3, 32)]
    assert len(said) == 1 and "predicted from padding" in said[0]


def test_labels_on_padding_in_a_later_row():
    batch = collate(ROWS)
    batch["labels"][3, 20] = 5
    passes, said = compare(build("llama"), batch, micro_rows=1)
    assert sorted(width for _, width in passes) == [6, 9, 17, 25, 26, 30, 30]
    assert len(said) == 1 and "predicted from padding" in said[0]


def test_label_on_the_first_padding_token_is_packed():
    batch = collate(ROWS)
    batch["labels"][1, 9] = 2
    passes, said = compare(build("llama"), batch)
    assert [rows for rows, _ in passes] == [1] and not said


def test_hole_in_a_mask_keeps_distances():
    batch = collate(ROWS)
    batch["attention_mask"][0, 10:14] = 0
    batch["labels"][0, 10:15] = -100
    assert compare(build("mistral"), batch)[0] == [(7, 30)]


@pytest.mark.parametrize("left", [False, True])
def test_without_labels_every_token_after_the_first_is_a_target(left):
    model, batch = build("llama"), collate(ROWS, left=left)
    del batch["labels"]
    expected = outcome(model, per_row_loss(model, [row | {"labels": row["input_ids"]} for row in ROWS]))
    assert error(stepped(model, batch, micro_rows=3), expected) < ROUNDING


def test_without_a_mask():
    ids = torch.randint(3, VOCABULARY, (3, 8))
    assert compare(build("llama"), {"input_ids": ids}, {"input_ids": ids, "labels": ids})[0] == [(1, 24)]


def test_labels_that_are_already_shifted():
    batch = collate(ROWS)
    shifted = {key: batch[key] for key in ("input_ids", "attention_mask")}
    compare(build("llama"), shifted | {"shift_labels": F.pad(batch["labels"][:, 1:], (0, 1), value=-100)}, batch)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba"])
@pytest.mark.parametrize("fast", [True, False])
def test_documents_of_packed_rows_stay_apart(name, fast):
    model, documents = build(name), [row | {"labels": row["input_ids"]} for row in ROWS]
    lines = [documents[:3], documents[3:]]
    batch = collate([{key: [x for row in line for x in row[key]] for key in ROWS[0]} for line in lines])
    positions = [[at for row in line for at in range(len(row["labels"]))] for line in lines]
    batch["position_ids"] = torch.tensor([line + [0] * (65 - len(line)) for line in positions])
    expected = outcome(model, per_row_loss(model, documents))
    assert error(stepped(model, batch, wb.losses.causal_lm(fast=fast)), expected) < ROUNDING


def test_flattening_collator():
    model, flatten = build("llama"), transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    expected = outcome(model, per_row_loss(model, ROWS))
    got = stepped(model, wb.Rows(ROWS, flatten), micro_rows=4)
    assert error(got, expected) < ROUNDING and got[2] == FAST


def test_flattening_collator_with_a_balance_loss():
    model, flatten = build("mixtral"), transformers.DataCollatorWithFlattening()
    got = stepped(model, wb.Rows(ROWS, flatten), micro_rows=4)
    assert error(got, outcome(model, model(**collate(ROWS)).loss)) < ROUNDING


def test_counts():
    step = wb.Step(build("llama"), wb.losses.causal_lm())
    ids = torch.tensor([[5, 6, 7, 5, 6, 7]])
    assert step.evaluate({"input_ids": ids[:, :3], "labels": ids[:, :3]}).counts == {"loss": 2}
    packed = {"input_ids": ids, "labels": ids, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])}
    assert step.evaluate(packed).counts == {"loss": 4}


def test_window():
    model = build("llama")
    expected = outcome(model, per_row_loss(model, ROWS))
    (window,) = wb.windows([collate(ROWS[:2]), collate(ROWS[2:])], 2)
    assert error(stepped(model, window), expected) < ROUNDING


def test_keys_that_the_model_does_not_read_are_left_out():
    batch = collate(ROWS)
    extra = {"source": list("abcdefg"), "length": torch.arange(7), "token_type_ids": batch["attention_mask"]}
    passes, said = compare(build("llama"), batch | extra, batch)
    assert [rows for rows, _ in passes] == [1] and not said


def test_keys_that_the_model_reads_reach_it():
    batch = collate(ROWS)
    passes, said = compare(build("gpt2"), batch | {"token_type_ids": batch["input_ids"] % 2}, micro_rows=4)
    assert set(passes) == {(4, 30), (3, 30)}
    assert len(said) == 1 and "token_type_ids" in said[0]


@pytest.mark.parametrize("name", ["llama", "mamba", "mixtral"])
def test_row_of_padding_alone_in_a_pass(name):
    batch = collate(ROWS)
    batch["attention_mask"][3], batch["labels"][3] = 0, -100
    compare(build(name), batch, micro_rows=1)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_step_without_targets_adds_no_gradient(name):
    model = build(name)
    with notices() as said:
        wb.Step(model, wb.losses.causal_lm()).backward(collate(ROWS[-1:]))
    assert not take_gradients(model) and len(said) == 1


def test_any_module_that_returns_logits():
    class Bigram(torch.nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids)

    model, batch = Bigram(VOCABULARY, VOCABULARY).double(), collate(ROWS)
    logits = model(batch["input_ids"], None)[:, :-1]
    expected = outcome(model, F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten()))
    with notices() as said:
        got = stepped(model, batch, micro_rows=2)
    assert error(got, expected) < 1e-12 and not got[2]
    assert len(said) == 1 and "not a transformers model" in said[0]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"ids": torch.ones(2, 3).long()}, "input_ids"),
        ({"input_ids": torch.ones(2, 3).long(), "labels": torch.ones(2, 4).long()}, r"labels have shape \(2, 4\)"),
    ],
)
def test_bad_batches(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.Step(build("llama"), wb.losses.causal_lm()).backward(batch)
