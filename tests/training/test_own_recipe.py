"""The recipe on the manual's page, against a plain loop."""

import json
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
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from wholebatch.training import origin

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


@pytest.mark.parametrize("flags", [[], ["--bits=8", "--engine=fsdp"]])
def test_a_new_head_trains_beside_the_adapters(words, tmp_path, flags):
    tiny.model(tmp_path / "base", head=AutoModelForMaskedLM)
    words += ["--lora-rank=2", *flags]
    assert (ranks.run(2, run, *words)[0] if flags else run(*words)) == 0
    assert_evaluated(tmp_path / "out")
    saved = load_file(tmp_path / "out/model/model.safetensors")
    assert saved["classifier.bias"].all() and saved["bert.pooler.dense.bias"].all()  # They began as zeros.


def test_a_run_that_began_with_its_new_head_frozen_goes_on_so(words, tmp_path, monkeypatch):
    tiny.model(tmp_path / "base", head=AutoModelForMaskedLM)
    with monkeypatch.context() as patch:
        patch.setattr(origin, "pin", lambda *both, pin=origin.pin: pin(*both) | {"trains_new_weights": False})
        assert run(*words, "--lora-rank=2", "--steps=1") == 0
    record = json.loads((file := tmp_path / "out/run.json").read_text())
    del record["pinned"]["trains_new_weights"]
    file.write_text(json.dumps(record))
    assert run(*words, "--lora-rank=2", "--steps=2") == 0
    assert not load_file(tmp_path / "out/model/model.safetensors")["classifier.bias"].any()


@pytest.mark.parametrize(
    ("bad", "why"),
    [({"body": "w1", "label": 3}, "the label 3"), ({"label": 1}, "'body' is"), ({"body": "w1", "label": [1]}, "int()")],
)
def test_a_bad_row_is_named_or_skipped(words, tmp_path, capsys, bad, why):
    rows = [{"body": row["text"], "label": row["label"]} for row in ROWS]
    tiny.write(tmp_path / "rows.jsonl", [*rows[:2], bad, *rows[2:]])
    assert run(*words, "--columns=text=body") == 2 and f"rows.jsonl, line 3: {why}" in capsys.readouterr().err
    assert run(*words, "--columns=text=body", "--skip-bad-rows") == 0
    assert_equals_a_plain_loop(tmp_path)


def rewrite(script, old, new):
    text = Path(script).read_text()
    assert old in text
    Path(script).write_text(text.replace(old, new))


def test_a_row_is_cut_to_the_models_positions(words, tmp_path, capsys):
    tiny.write(tmp_path / "rows.jsonl", [{"text": "w1 " * 99, "label": 1}])
    assert run(*words, "--max-length=65") == 2 and "the 64 positions" in capsys.readouterr().err
    assert run(*words) == 0 and tiny.lines(tmp_path / "out/metrics.jsonl")[0]["tokens"] == 64


def test_its_own_flags_leave_no_secret_and_no_folder(words, tmp_path, capsys):
    flags = ['api_key: str = ""', 'url: str = ""', "extra: tuple[str, ...] = ()", "lexicon: Path | None = None"]
    rewrite(words[0], "    classes: int", "".join(f"    {flag}\n" for flag in flags) + "    classes: int")
    rewrite(words[0], "import torch\n", "import torch\nfrom pathlib import Path\n")
    words += ["--url=https://u:hush@h.invalid/v1", "--extra", str(tmp_path / "a"), f"hf_{'hush' * 9}"]
    words += [f"--lexicon={tmp_path}/b c/d", "--steps=1"]
    assert run(*words, "--api-key=hush") == 0
    for page in ("model/README.md", "report.html"):
        text = (tmp_path / "out" / page).read_text()
        assert "https://***@h.invalid/v1" in text and "hush" not in text and tmp_path.name not in text
    assert "\nlexicon: d\n" in (tmp_path / "out/model/README.md").read_text()
    assert run(*words, "--api-key=hush2") == 2 and "the content of --api-key has changed." in capsys.readouterr().err


@pytest.mark.parametrize("named", ["the frozen weights", "hidden_act of the recipe's model", "vocabulary"])
def test_what_it_loads_and_tokenises_by_itself_identifies_the_run(words, tmp_path, capsys, named):
    own = """
class Own(Classify):
    def convert(self, row):
        return row

    def load(self, device):
        model = AutoModelForSequenceClassification.from_pretrained(self.settings.model)
        model.bert.requires_grad_(False)
        return model

    def collate(self, examples):
        columns = {name: torch.tensor([x[name] for x in examples]) for name in examples[0].keys() - {"text", "row"}}
        return {**self.tokenizer([x["text"] for x in examples], padding=True, return_tensors="pt"), **columns}

main(Own, Flags)"""
    rewrite(words[0], 'if __name__ == "__main__":\n    main(Classify, Flags)', own)
    assert [run(*words, f"--steps={steps}") for steps in (1, 2)] == [0, 0]
    if "weights" in named:
        weights = load_file(file := tmp_path / "base/model.safetensors")
        save_file(weights | {"bert.pooler.dense.bias": weights["bert.pooler.dense.bias"] + 1}, file, {"format": "pt"})
    elif named == "vocabulary":
        content = json.loads((file := tmp_path / "base/tokenizer.json").read_text())
        (ids := content["model"]["vocab"]).update(w1=ids["w2"], w2=ids["w1"])
        file.write_text(json.dumps(content))
    else:
        rewrite(tmp_path / "base/config.json", '"gelu"', '"relu"')
    assert run(*words, "--steps=3") == 2 and named in capsys.readouterr().err
