"""Each way to install the package gives one that trains, away from the checkout."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import environments
import pytest
import tiny

ROOT = Path(__file__).parents[1]


def run(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_install(kind, tmp_path):
    source, home = tmp_path / "source", tmp_path / "home"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    wanted = {path.relative_to(source / "src") for path in (source / "src").rglob("*") if path.is_file()}
    if kind == "git":
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
            run("git", *words, cwd=source)
        package = f"git+{source.as_uri()}"
    else:
        run(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_{kind}('dist')", cwd=source)
        (package,) = (source / "dist").iterdir()

    python = environments.without(home / "venv", "wholebatch")
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        package,
        cwd=home,
    )
    shutil.rmtree(source)
    site = Path(run(python, "-c", "import wholebatch; print(wholebatch.__file__)", cwd=home).strip()).parents[1]
    assert site.is_relative_to(home) and all((site / path).exists() for path in wanted)

    generator = random.Random(0)
    tiny.write(
        home / "pairs.jsonl", [{"query": tiny.text(generator), "positive": tiny.text(generator)} for _ in range(8)]
    )
    flags = ["--model", tiny.model(home / "base"), "--data", "pairs.jsonl", "--batch-size", 4, "--out", "out"]
    run(home / "venv/bin/wholebatch", "embed", *flags, "--epochs", 1, cwd=home)
    assert [json.loads(line)["step"] for line in (home / "out/metrics.jsonl").read_text().splitlines()] == [1, 2]
    assert (home / "out/report.html").exists() and (home / "out/model/model.safetensors").exists()
