"""The one thing to run on a new GPU. docs/gpus.md describes it."""

import sys
import time
from pathlib import Path

STARTED = time.monotonic()
"""The time limit counts from here, before torch is imported."""

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "src"))  # wholebatch need not be installed.
