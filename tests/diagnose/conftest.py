import json
import os
import sys
import textwrap
from pathlib import Path

import pytest

from wholebatch.diagnose import commands


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    # The commands are written as a user would type them, in an activated environment. DeepSpeed needs ninja there too.
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("COLUMNS", "200")


@pytest.fixture
def doctor(tmp_path):
    """Run the doctor, and return its JSON with the exit code and the findings' ids."""

    def run(*command, flags=()):
        report = tmp_path / "report.json"
        code = commands.doctor(["--json", str(report), "--timeout", "280", *map(str, (*flags, "--", *command))])
        found = json.loads(report.read_text())
        return {**found, "code": code, "ids": [finding["id"] for finding in found["findings"]]}

    return run


@pytest.fixture
def script(tmp_path):
    def write(source, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return tmp_path / name

    return write
