import os
import shutil
import tempfile

import pytest
import torch
from hypothesis import settings

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Tests fork their ranks, and a fork hangs in any OpenMP pool that its parent has started.
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Prepared rows go to a cache that ends with the run. `datasets` reads the variable when it is imported."""
    folder = os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="test-cache-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
