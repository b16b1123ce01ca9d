"""`wb.losses.dpo` against its formulas on each row alone, and against TRL's trainers in one pass."""

import math
import random

import pytest
import tiny
import torch
import torch.nn.functional as F
from datasets import Dataset
from language_models import build, collate, error, outcome, take_gradients

import wholebatch as wb

ROUNDING = 3e-5


def pairs(count=5):
    generator, rows = random.Random(0), []

    def words():
        return generator.choices(range(4, 44), k=generator.randint(2, 9))

    for prompt in (words() for _ in range(count)):
        for answer in (words(), words()):
            labels, reference = [-100] * len(prompt) + answer, -4 * len(answer) * generator.random()
            rows.append({"input_ids": prompt + answer, "labels": labels, "reference": reference})
    return rows


def columns(rows):
    return collate(rows) | {"reference": torch.tensor([row["reference"] for row in rows])}


def stepped(model, objective, rows, collate=columns, **options):
    result = wb.Step(model, objective, **options).backward(wb.Rows(rows, collate))
    return result, (result.loss, take_gradients(model))


@pytest.mark.parametrize("loss", ["sigmoid", "ipo"])
def test_the_losses_with_a_reference(loss):
    model, rows, ratios = build("llama"), pairs(), []
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
        ratios.append(-F.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum") - row["reference"])
    r, n = torch.stack(ratios), (collate(rows)["labels"] != -100).sum(1)
    margin = 0.3 * (r[::2] - r[1::2])
    each = -F.logsigmoid(margin) if loss == "sigmoid" else (r[::2] / n[::2] - r[1::2] / n[1::2] - 1 / 0.6) ** 2
    expected = outcome(model, each.mean())
    for tokens in (6, None):
        result, got = stepped(model, wb.losses.dpo(loss, beta=0.3), rows, micro_tokens=tokens)
        assert error(got, expected) < ROUNDING
        assert result.terms["reward_margin"] == pytest.approx(margin.mean().item(), rel=1e-4)
        assert result.terms["reward_accuracy"] == pytest.approx((margin > 0).float().mean().item())


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_the_losses_without_a_reference_are_those_of_trl(loss, tmp_path):
    module = pytest.importorskip(f"trl.experimental.{'cpo' if loss == 'simpo' else 'orpo'}")
    name, options = ("CPO", {"loss_type": "simpo"}) if loss == "simpo" else ("ORPO", {})
    config = getattr(module, f"{name}Config")(tmp_path, beta=0.3, use_cpu=True, bf16=False, max_length=64, **options)
    model, rows = build("llama"), pairs()
    data = Dataset.from_list([{"prompt": "w1 ", "chosen": "w2", "rejected": "w3"}])
    trainer = getattr(module, f"{name}Trainer")(
        model, args=config, train_dataset=data, processing_class=tiny.tokenizer()
    )
    sides = {"chosen": collate(rows[::2]), "rejected": collate(rows[1::2])}
    batch = {f"{side}_{key}": value for side, some in sides.items() for key, value in some.items()}
    theirs, metrics = trainer.get_batch_loss_metrics(model, batch)
    expected = outcome(model, theirs)

    def with_prompts(rows):
        batch = collate([row | {"labels": row["input_ids"]} for row in rows])
        return batch | {"completion_mask": collate(rows)["labels"] != -100}

    form = with_prompts if loss == "orpo" else collate
    result, got = stepped(model, wb.losses.dpo(loss, beta=0.3), rows, form, micro_tokens=12)
    assert error(got, expected) < ROUNDING
    ours = [result.terms[name] for name in ("reward_accuracy", "reward_margin", "nll")]
    assert ours == pytest.approx([metrics[x] for x in ("rewards/accuracies", "rewards/margins", "nll_loss")], rel=1e-4)


@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "simpo", "orpo"])
def test_a_pair_with_equal_rows_or_without_an_answer_counts_in_no_term(loss):
    model, rows = build("llama"), pairs(2)
    unanswered = rows[1] | {"labels": [-100] * len(rows[1]["labels"])}
    objective = wb.losses.dpo(loss, nll_weight=0.5, fast=loss in ("sigmoid", "orpo"))
    alone, expected = stepped(model, objective, rows)
    result, got = stepped(model, objective, [rows[0], rows[0], *rows, rows[0], unanswered], micro_tokens=10)
    assert error(got, expected) < ROUNDING and result.counts == alone.counts
    assert result.terms == pytest.approx(alone.terms, rel=1e-4)


def test_what_is_refused():
    with pytest.raises(TypeError, match="needs the column 'reference'"):
        stepped(build("llama"), wb.losses.dpo(fast=False), pairs(), collate)
    for options in ({"loss": "hinge"}, {"beta": 0}, {"beta": math.nan}):
        with pytest.raises(ValueError, match="must be"):
            wb.losses.dpo(**options)
