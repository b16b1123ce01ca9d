"""`wholebatch score` and `wb.Scorer`."""

import json
import random
import shutil
import subprocess
import sys

import pytest
import tiny
import tiny_towers
import transformers
from PIL import Image

import wholebatch as wb
from wholebatch.recipes.score import score


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: tiny_towers.saved(tmp_path_factory.mktemp(kind), kind) for kind in ("clip", "siglip")}


def load(folder):
    return transformers.AutoModel.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_score_equals_the_models_own_call(models, tmp_path, capsys, kind):
    contents = [tiny_towers.png(random.Random(seed)) for seed in range(18)]
    paths = [tmp_path / f"{number}.png" for number in range(18)]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    expected = tiny_towers.scores(load(models[kind]), tiny_towers.inputs(models[kind], ["w1 w2"], contents))[0]
    found = wb.score(models[kind], "w1 w2", [contents[0], Image.open(paths[1]), *paths[2:]])
    assert found.scores == pytest.approx(expected.tolist(), abs=1e-5)
    assert found.probabilities == pytest.approx(expected.softmax(0).tolist(), abs=1e-5)
    assert found.preferred == expected.argmax()
    assert (
        tiny.command("score", "--model", models[kind], "--caption", "w1 w2", "--json", tmp_path / "a.json", *paths) == 0
    )
    assert json.loads((tmp_path / "a.json").read_text())["scores"] == found.scores
    assert f"Preferred: {paths[found.preferred]}" in capsys.readouterr().out


def test_scoring_raises_value_errors(models, tmp_path):
    with pytest.raises(ValueError, match="model_type"):
        wb.Scorer(tmp_path)
    scorer = wb.Scorer(models["clip"])
    for caption, images, message in [("w1", [b"text"], "Image 0"), (" ", [b""], "empty"), ("w1", [], "no image")]:
        with pytest.raises(ValueError, match=message):
            scorer(caption, images)


def test_each_of_two_captions_is_scored(models, tmp_path, capsys):
    Image.new("RGB", (8, 8)).save(image := tmp_path / "a.png")
    score([f"--model={models['clip']}", "--caption", "w1", "--caption", "w2", f"--json={tmp_path}/a.json", str(image)])
    written, shown = json.loads((tmp_path / "a.json").read_text()), capsys.readouterr().out
    for caption in ["w1", "w2"]:
        assert written[caption]["scores"] == wb.score(models["clip"], caption, [image]).scores
        assert f"{caption}\n    score" in shown


def test_score_uses_the_saved_threshold(models, tmp_path, capsys):
    folder, paths = shutil.copytree(models["clip"], tmp_path / "model"), [tmp_path / "a.png", tmp_path / "\x1b[2Jb.png"]
    for seed, path in enumerate(paths):
        path.write_bytes(tiny_towers.png(random.Random(seed)))
    first, second = wb.score(folder, "w1", paths).probabilities
    config = json.loads((folder / "config.json").read_text())
    for factor, verdict in {0.99: "Preferred: ", 1.01: "A tie"}.items():
        (folder / "config.json").write_text(json.dumps(config | {"tie_threshold": factor * abs(first - second)}))
        assert tiny.command("score", "--model", folder, "--caption", "w1", *paths) == 0
        said = capsys.readouterr().out
        assert verdict in said
        assert f"{first:.4f}  {paths[0]}" in said
        assert "\x1b" not in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["w1", "gone.png"], "gone.png does not exist"),
        (["w1", __file__], "not an image"),
        (["", "a"], "is empty"),
        (["w1", "--json", "a.png", "b.png"], "a.png is an image"),
    ],
)
def test_score_names_bad_input_before_the_model_is_loaded(tmp_path, capsys, arguments, message):
    assert tiny.command("score", "--model", tmp_path, "--caption", *arguments) == 2
    assert message in capsys.readouterr().err


def test_a_scorer_needs_no_datasets(models):
    program = "import sys; sys.modules['datasets'] = None; import wholebatch as wb; from PIL import Image; "
    program += "print(wb.Scorer(sys.argv[1])('w1', [Image.new('RGB', (9, 9))]).probabilities)"
    assert subprocess.check_output([sys.executable, "-c", program, models["clip"]], text=True).strip() == "[1.0]"
