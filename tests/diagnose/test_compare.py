import functools
import json
from pathlib import Path

import pytest

from wholebatch.diagnose import commands
from wholebatch.diagnose.comparison import compare
from wholebatch.diagnose.snapshots import snapshot

LAYOUTS = str(Path(__file__).with_name("layouts.py"))
TRAINER = Path(__file__).parents[2] / "examples" / "diagnosis" / "healthy" / "trainer.py"


@functools.cache
def layout(*arguments):
    return snapshot(["python", LAYOUTS, *arguments])


def oks(comparison):
    return {name: check.ok for name, check in comparison.checks.items()}


@pytest.mark.parametrize(
    ("task", "code", "pattern", "factor"), [("classify", 1, "constant-factor", 4), ("causal", 0, "same", None)]
)
def test_trainer_under_accumulation(tmp_path, task, code, pattern, factor):
    command, report = f"python {TRAINER} --task {task}", tmp_path / "report.json"
    assert commands.compare(["--no-dropout", "--json", str(report), command, f"{command} --accumulate 4"]) == code
    found = json.loads(report.read_text())
    assert (found["pattern"], found["factor"]) == (pattern, factor and pytest.approx(factor, rel=1e-3))
    assert all(check["ok"] for check in found["checks"].values())
    assert ("accumulation count" in found["verdict"]) == bool(factor)


def test_a_factor_on_some_parameters_shows_before_clipping_and_despite_other_padding():
    comparison = compare(layout("1"), layout("4", "temperature"))
    assert (comparison.pattern, oks(comparison)) == ("partial-factor", {"weights": True, "rows": True, "dropout": True})
    assert sorted(item.factor for item in comparison.parameters) == pytest.approx([1, 1, 1, 2], rel=1e-4)


def test_a_mean_of_means_reweights_rows():
    comparison = compare(layout("1"), layout("4", "means"))
    assert comparison.pattern == "reweighted-rows"
    # Of 45 targets, the four micro-batches hold 5, 7, 15 and 18.
    assert f"between {45 / 4 / 18:.3g} and {45 / 4 / 5:.3g} times" in comparison.verdict


def test_other_weights_rows_and_dropout_make_a_difference_mean_nothing():
    comparison = compare(layout("1"), layout("1", "seed", "rows", "dropout"))
    assert (comparison.pattern, comparison.exit_code) == ("inconclusive", 1)
    assert oks(comparison) == {"weights": False, "rows": False, "dropout": False}


def test_gradients_that_were_never_reduced():
    two = snapshot(["torchrun", "--standalone", "--nproc-per-node", "2", LAYOUTS, "1", "unreduced"])
    comparison = compare(layout("1"), two)
    assert (comparison.pattern, oks(comparison)["rows"]) == ("ranks-disagree", True)
