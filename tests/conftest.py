import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports every trainer that it builds.
# Prepared rows go to a cache that ends with the run. `datasets` reads the variable when it is first imported.
CACHE = os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="test-cache-")
# Tests fork their ranks, and a fork hangs in any OpenMP pool that its parent has started.
torch.set_num_threads(1)
# Tests send these signals to the processes that they start, which under `nohup` or `&` would inherit ignoring them.
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    long = set(Path(__file__).with_name("long.txt").read_text().splitlines())
    for item in items:
        if item.nodeid.removeprefix("tests/") in long:
            item.add_marker(pytest.mark.long)


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
