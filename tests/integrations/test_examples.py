"""Every example of a drop-in or an objective runs on one and two ranks, and learns."""

import runpy
import sys
from pathlib import Path

import pytest
import tiny
from integrations import kit

ROOT = Path(__file__).parents[2] / "examples"
EXAMPLES = sorted([*ROOT.glob("drop_ins/*.py"), *ROOT.glob("objectives/*.py")])


def run(path, model):
    sys.argv = [str(path), model]
    names = runpy.run_path(str(path), run_name="__main__")
    return names["losses"], names.get("report")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("bert"), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_learns(path, model):
    (alone, report), (first, _), (second, _) = (*kit.run(1, run, path, model), *kit.run(2, run, path, model))
    assert first == second and alone[-1] < alone[0] and first[-1] < first[0]
    if path.parent.name == "objectives":
        assert report.ok
        assert first == pytest.approx(alone, rel=1e-3)
