import json
import os
import socket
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
def two_ranks():
    """What `torchrun --nproc-per-node 2` does, without the seconds that its own import of torch takes."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = ["WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={port}", "OMP_NUM_THREADS=1"]
    return [*shared, "sh", "-c", 'RANK=1 LOCAL_RANK=1 python "$@" & RANK=0 LOCAL_RANK=0 python "$@" && wait $!', "sh"]


@pytest.fixture
def script(tmp_path):
    def write(source, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return tmp_path / name

    return write
