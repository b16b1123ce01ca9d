"""`wholebatch dpo` against the plain computation: every answer alone, beside a frozen copy of the model."""

import copy
import math
import random
import signal

import chats
import peft
import pytest
import tiny
import torch
import torch.nn.functional as F
from runs import signal_at
from transformers import AutoModelForCausalLM

from wholebatch.step import Step

SGD = ["--optimizer", "sgd", "--lr", 0.1, "--schedule", "constant", "--max-grad-norm", 0, "--no-shuffle"]
GENERATOR = random.Random(0)
ROWS = [
    {"prompt": row["messages"][:-1], "chosen": tiny.text(GENERATOR, 7), "rejected": tiny.text(GENERATOR, 7)}
    for row in chats.conversations(GENERATOR, 7)  # The last batch of 3 leaves a second process no pair.
]
ROWS[1]["rejected"] = ROWS[1]["chosen"]


def token_logprobs(model, row, side):
    """Those of the whole row, and those of its answer."""
    ids = chats.tokens({"messages": [*row["prompt"], {"role": "assistant", "content": row[side]}]})["input_ids"]
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1]
    found = -F.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")
    return found, found[-len(row[side].split()) - 1 :]


def margins(model, reference, rows):
    def reward(row, side):
        return 0.1 * (token_logprobs(model, row, side)[1] - token_logprobs(reference, row, side)[1]).sum()

    return torch.stack([reward(x, "chosen") - reward(x, "rejected") for x in rows if x["chosen"] != x["rejected"]])


def plain_run(model, steps):
    """The loss and gradient norm of each step, and the last evaluation's loss, accuracy and margin."""
    reference, found = copy.deepcopy(model).requires_grad_(False), []
    optimizer = torch.optim.SGD(trained := [p for p in model.parameters() if p.requires_grad], lr=0.1)
    for step in range(steps):
        (loss := -F.logsigmoid(margins(model, reference, ROWS[step % 3 * 3 :][:3])).mean()).backward()
        found += [loss.item(), torch.cat([p.grad.flatten() for p in trained]).norm().item()]
        optimizer.step()
        optimizer.zero_grad()
    last = margins(model, reference, ROWS[::-1]).detach()
    return [*found, -F.logsigmoid(last).mean().item(), (last > 0).float().mean().item(), last.mean().item()]


def results(out):
    last = tiny.lines(out / "eval.jsonl")[-1]
    curve = [line[name] for line in tiny.lines(out / "metrics.jsonl") for name in ("loss", "grad_norm")]
    return [*curve, last["loss"], last["reward_accuracy"], last["reward_margin"]]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chats.model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    """What `sft` has made, with dropout."""
    folder = tmp_path_factory.mktemp("sft")
    data = tiny.write(folder / "rows.jsonl", chats.conversations(random.Random(1), 4))
    flags = ["--lora-rank", 4, "--lora-dropout", 0.3, "--lr", 0.05, "--steps", 2]
    assert tiny.command("sft", "--model", base, "--data", data, "--out", folder / "out", *flags) == 0
    return folder / "out/model"


@pytest.fixture
def run(base, tmp_path):
    data, held = tiny.write(tmp_path / "rows.jsonl", ROWS), tiny.write(tmp_path / "held.jsonl", ROWS[::-1])
    fixed = ["--model", base, "--data", data, "--eval-data", held, "--out", tmp_path / "out", "--batch-size", 3, *SGD]
    return lambda *flags, world=1: tiny.command("dpo", *fixed, *flags, world=world)


@pytest.mark.parametrize(("engine", "adapted"), [("ddp", True), ("fsdp", False), ("deepspeed", True)])
def test_an_extended_run_keeps_the_model_as_loaded_as_its_reference(engine, adapted, run, base, adapter, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base)
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapted else model
    flags = ["--model", adapter if adapted else base]
    assert run(*flags, "--steps", 1) == 0
    assert run(*flags, "--steps", 4, "--engine", engine, "--micro-tokens", 20, world=2) == 0
    assert results(tmp_path / "out") == pytest.approx(plain_run(model.eval(), 4), rel=2e-4)


def test_the_reference_runs_once_and_only_for_the_rows_that_are_trained_on(run, base, tmp_path, monkeypatch):
    mapped, own = [], Step.map
    monkeypatch.setattr(Step, "map", lambda step, fn, rows: mapped.append(len(rows) // 2) or own(step, fn, rows))
    with monkeypatch.context() as patch:
        signal_at(patch, 1, signal.SIGTERM)
        assert run("--steps", 2) == 128 + signal.SIGTERM
    assert run("--steps", 2) == 0 and mapped == [3, 3, 7]
    (tmp_path / "out/.wholebatch/reference-training.npz").write_text("damaged")
    assert run("--steps", 4, "--samples", 1, "--sample-tokens", 2) == 0 and mapped[3:] == [1, 3]
    assert results(tmp_path / "out") == pytest.approx(
        plain_run(AutoModelForCausalLM.from_pretrained(base), 4), rel=2e-4
    )
    report, card = ((tmp_path / "out" / name).read_text() for name in ("report.html", "model/README.md"))
    assert "Term: reward_margin" in report and "Sample answers" in report and "`reward_accuracy` | 0.5000" in card


def test_another_run_in_the_folder_does_not_take_its_reference(run, adapter, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("wholebatch.training.run.Run.evaluate_if_due", lambda _: exit(3))
        assert run("--steps", 1) == 3
    assert run("--steps", 1, "--model", adapter) == 0
    assert results(tmp_path / "out")[0] == pytest.approx(math.log(2), abs=1e-9)


@pytest.mark.parametrize("quantised", [False, True])
def test_policy_and_reference_agree_at_first_in_bf16_and_with_lora_dropout(quantised, run, adapter, tmp_path, capsys):
    flags = ["--bits", 4, "--lora-rank", 4, "--lora-dropout", 0.3] if quantised else ["--model", adapter]
    assert run("--precision", "bf16", "--steps", 1, "--shuffle", "--micro-tokens", 20, "--merge", *flags) == 0
    [line], [before, _] = (tiny.lines(tmp_path / "out" / name) for name in ("metrics.jsonl", "eval.jsonl"))
    assert [line["loss"], before["loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-9) and line["grad_norm"] > 0
    assert line["terms"]["reward_accuracy"] == before["reward_accuracy"] == 0.5
    assert line["rows"] == 3 and line["tokens_run"] < line["tokens"]
    assert "--dropout 0.3" in capsys.readouterr().err
    assert (
        chats.IDS["<end>"]
        in AutoModelForCausalLM.from_pretrained(tmp_path / "out/merged").generation_config.eos_token_id
    )


def test_orpo_has_no_reference_and_its_cross_entropy_covers_the_prompt(run, base, tmp_path, monkeypatch):
    monkeypatch.delattr(Step, "map")
    assert run("--loss", "orpo", "--beta", 0.4, "--steps", 1, "--micro-tokens", 9) == 0
    model, rows = AutoModelForCausalLM.from_pretrained(base), [ROWS[0], ROWS[2]]
    chosen, rejected = ([token_logprobs(model, row, side) for row in rows] for side in ("chosen", "rejected"))
    odds = [torch.stack([answer.mean() for _, answer in side]).exp().logit() for side in (chosen, rejected)]
    loss = -torch.cat([whole for whole, _ in chosen]).mean() - 0.4 * F.logsigmoid(odds[0] - odds[1]).mean()
    assert results(tmp_path / "out")[0] == pytest.approx(loss.item(), rel=1e-5)


def test_a_dry_run_shows_both_answers(run, tmp_path, capsys):
    assert run("--dry-run") == 0 and not (tmp_path / "out").exists()
    printed = capsys.readouterr().out
    assert all(
        f"line 1, {side}:" in printed and f"{ROWS[0][side]} <end>⟧" in printed for side in ("chosen", "rejected")
    )
    assert run("--gamma", 1) == 2 and "--loss simpo" in capsys.readouterr().err
