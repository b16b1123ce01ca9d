"""The exactness tests and the benchmarks on a GPU, offline and with random-init models.

    python -m benchmarks.gpu_check [--toy] [--out FOLDER]

`--toy` runs the same at a size that suits a CPU. The benchmarks run even if a test fails.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    options = parser.parse_args()
    if not (options.toy or torch.cuda.is_available()):
        parser.error("torch sees no GPU. --toy runs on a CPU")
    folders = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(folders)}
    commands = [
        ["pytest", "-q", "-p", "no:cacheprovider", "tests/gpu"],
        ["benchmarks.speed", "--scale", "toy" if options.toy else "gpu", "--out", options.out.absolute()],
    ]
    codes = [subprocess.run([sys.executable, "-m", *words], cwd=ROOT, env=environment).returncode for words in commands]
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
