"""The recipe on the manual's page, against a plain loop."""

import random
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

GENERATOR = random.Random(0)
ROWS = [{"text": tiny.text(GENERATOR), "label": GENERATOR.randrange(3)} for _ in range(11)]
SGD = ["--optimizer=sgd", "--lr=0.1", "--schedule=constant", "--max-grad-norm=0", "--no-shuffle", "--dropout=0"]


@pytest.fixture
def words(tmp_path):
    """The page's script, and flags for it. The last batch leaves a second process no row."""
    page = (Path(__file__).parents[2] / "docs/own-recipe.md").read_text()
    (script := tmp_path / "classify.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    model = tiny.model(tmp_path / "base", head=AutoModelForSequenceClassification, num_labels=3)
    data = tiny.write(tmp_path / "rows.jsonl", ROWS)
    flags = {"model": model, "data": data, "eval-data": data, "out": tmp_path / "out", "classes": 3, "batch-size": 5}
    return [str(script), *(f"--{name}={value}" for name, value in flags.items()), *SGD]


def run(*words):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", list(words))
        runpy.run_path(words[0], run_name="__main__")
    return stop.value.code


def plain_loss(model, rows):
    """The loss and the accuracy, with every row alone."""
    scores = torch.cat([model(tiny.tokenizer()(row["text"], return_tensors="pt").input_ids).logits for row in rows])
    label = torch.tensor([row["label"] for row in rows])
    target = 0.8 * F.one_hot(label, 3) + 0.2 * scores.detach().softmax(1)
    return F.cross_entropy(scores, target), (scores.argmax(1) == label).float().mean()


def assert_evaluated(out):
    saved, last = AutoModelForSequenceClassification.from_pretrained(out / "model"), tiny.lines(out / "eval.jsonl")[-1]
    assert [last["loss"], last["accuracy"]] == pytest.approx([x.item() for x in plain_loss(saved, ROWS)], rel=1e-4)


def assert_equals_a_plain_loop(folder):
    model, expected = AutoModelForSequenceClassification.from_pretrained(folder / "base"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for start in (0, 5, 10):
        (loss := plain_loss(model, ROWS[start : start + 5])[0]).backward()
        expected += [loss.item(), torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()]
        optimizer.step()
        optimizer.zero_grad()
    logged = [line[name] for line in tiny.lines(folder / "out/metrics.jsonl") for name in ("loss", "grad_norm")]
    assert logged == pytest.approx(expected, rel=1e-4)
    assert_evaluated(folder / "out")


def test_it_starts_its_own_processes(words, tmp_path):
    subprocess.run([sys.executable, *words, "--nproc=2"], check=True)
    assert_equals_a_plain_loop(tmp_path)
    assert "wholebatch classify" in (tmp_path / "out/report.html").read_text()


def test_it_resumes_under_another_engine(words, tmp_path):
    assert run(*words, "--steps=1") == 0
    assert ranks.run(2, run, *words, "--steps=3", "--engine=fsdp", "--micro-tokens=12") == [0, 0]
    assert_equals_a_plain_loop(tmp_path)
    code = re.search(r"```python\n(.*?)```", (tmp_path / "out/model/README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("path/to/this/folder", str(tmp_path / "out/model")), names := {})
    assert names["model"].num_labels == 3


def test_its_own_flags_and_examples_identify_the_run(words, capsys):
    assert run(*words, "--steps=1") == 0
    assert run(*words, "--trust=0.5") == 2 and "--trust was 0.2 and is now 0.5" in capsys.readouterr().err
    Path(words[0]).write_text(Path(words[0]).read_text().replace('row["text"]', 'row["text"][1:]'))
    assert run(*words) == 2 and "a change in the examples" in capsys.readouterr().err


def test_adapters_alone_train_and_are_merged(words, tmp_path):
    assert run(*words, "--lora-rank=2") == 0
    assert_evaluated(tmp_path / "out")
    base, saved = (AutoModelForSequenceClassification.from_pretrained(tmp_path / x) for x in ("base", "out/model"))
    changed = {name for name, value in base.state_dict().items() if not value.equal(saved.state_dict()[name])}
    assert changed == {f"{name}.weight" for name, x in base.named_modules() if isinstance(x, torch.nn.Linear)}


@pytest.mark.parametrize(("bad", "why"), [({"body": "w1", "label": 3}, "the label 3"), ({"label": 1}, "'body' is")])
def test_a_bad_row_is_named_or_skipped(words, tmp_path, capsys, bad, why):
    rows = [{"body": row["text"], "label": row["label"]} for row in ROWS]
    tiny.write(tmp_path / "rows.jsonl", [*rows[:2], bad, *rows[2:]])
    assert run(*words, "--columns=text=body") == 2 and f"rows.jsonl, line 3: {why}" in capsys.readouterr().err
    assert run(*words, "--columns=text=body", "--skip-bad-rows") == 0
    assert_equals_a_plain_loop(tmp_path)
