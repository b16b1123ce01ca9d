"""Runs a command with the simulated device. Where that cannot be built, the command runs without it."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import simulated_cuda

try:
    environment = simulated_cuda.environment()
except simulated_cuda.Unavailable as reason:
    environment = os.environ | {"SIMULATED_CUDA_MISSING": str(reason)}
    print(f"There is no simulated device, because {reason}.", file=sys.stderr)
os.execvpe(sys.argv[1], sys.argv[1:], environment)
