"""`Step.map` against the callback on the whole share."""

import random

import language_models as lm
import pytest
import ranks
import torch
import toys
import transformers
from torch import nn

import wholebatch as wb


def tags(model, micro):
    mask = micro["attention_mask"]
    return {"logits": model(micro) * mask[..., None], "sizes": (mask.sum(1),), "rate": 0.5}


def random_shares():
    for seed in range(20):
        generator, model = random.Random(seed), toys.Tagger()
        step = wb.Step(model, toys.tagging(), **toys.any_limits(generator))
        mine = toys.my_share(generator, toys.examples(generator, 9))
        found = step.map(tags, toys.any_form(generator, mine))
        assert len(found["logits"]) == len(mine) and not found["logits"].requires_grad
        if mine:
            torch.testing.assert_close(found, tags(model, toys.collate(mine)))


@pytest.mark.parametrize("world", [1, 3])
def test_each_process_gets_its_own_rows_in_their_order(world):
    ranks.run(world, random_shares)


def test_texts_come_back_in_their_order():
    step = wb.Step(nn.Linear(1, 1), toys.tagging(), micro_tokens=4)
    rows = wb.Rows(["a", "four", "bb", "ccc"], list, length=len)
    assert step.map(lambda model, texts: [text.upper() for text in texts], rows) == ["A", "FOUR", "BB", "CCC"]


def test_the_objectives_encoder_runs_with_its_fast_paths():
    def encode(model, micro):
        widths.append(micro["input_ids"].shape[1])
        return model(**micro).last_hidden_state[:, 0]

    model, widths, batch = lm.build("bert", transformers.AutoModel), [], lm.collate(lm.examples())
    del batch["labels"]
    step, expected = wb.Step(model, wb.losses.info_nce(encode), micro_rows=1), encode(model, batch)
    step.map(encode, batch)
    widths.clear()
    torch.testing.assert_close(step.map(encode, batch), expected, atol=1e-4, rtol=0)
    assert sorted(widths) == sorted(batch["attention_mask"].sum(1).tolist())


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda model, x: x.sum(), "0 rows for 2"),
        (lambda model, x: (x, x.mean()), "one number for all its rows"),
        (lambda model, x: {"x": x, "cache": iter(x)}, "no rows can be found"),
    ],
)
def test_a_result_that_depends_on_the_cut_is_refused(fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.Step(nn.Linear(1, 1), toys.tagging(), micro_rows=2).map(fn, torch.arange(4.0))
