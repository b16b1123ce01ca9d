import random
import shutil

import pytest
import tiny
from runs import Job


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("loop"), random.Random(0)
    rows = [{"query": tiny.text(generator), "positive": tiny.text(generator)} for _ in range(11)]
    job = Job(tiny.model(folder / "bert"), tiny.write(folder / "rows.jsonl", rows), folder / "out")
    assert job.run() == 0
    return job


@pytest.fixture
def job(unbroken, tmp_path):
    return Job(unbroken.model, shutil.copy(unbroken.data, tmp_path), tmp_path / "out")
