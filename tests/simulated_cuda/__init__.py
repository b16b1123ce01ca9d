"""A device called `cuda` for a CPU-only torch. Its kernels run on the host, so code takes its CUDA branches and still
computes real numbers.

    python tests/simulated_cuda python -m pytest tests/gpu
    python tests/simulated_cuda python -m wholebatch sft --nproc 2 ...

Every Python process that the command starts has the device. `SIMULATED_CUDA_BYTES` (default 80e9) is its memory, and
`SIMULATED_CUDA_COUNT` (default 2) the number of devices. An empty `CUDA_VISIBLE_DEVICES` hides them.
Inside, `simulated_cuda.counts` has what was counted.

It has `is_cuda`, CUDA's autocast lists, autograd's device thread, a generator of its own, pinned memory, an error for
mixed devices, capped memory, and flash attention with its checks. It lacks time, streams and their races,
fragmentation, NCCL (collectives travel over gloo), cuDNN, Triton and bitsandbytes' own kernels. A figure from it is a
count or a simulation, never a measurement of a GPU.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
ACTIVE = "SIMULATED_CUDA_LIBRARY" in os.environ


class Unavailable(Exception):
    """The device cannot be built here. The message says why."""


def build():
    """The compiled part, built for this environment's torch unless that has been done."""
    torch = Path(find_spec("torch").origin).parent
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    if any((torch / "lib").glob("libtorch_[ch][ui][dp]*")):
        raise Unavailable("it needs a CPU-only build of torch")
    source = HERE / "backend.cpp"
    digest = hashlib.sha256(source.read_bytes() + (torch / "version.py").read_bytes() + bytes(torch)).hexdigest()
    library = HERE.parents[1] / "build" / f"simulated_cuda_{digest[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            if not shutil.which("g++"):
                raise Unavailable("it needs the compiler g++")
            draft = library.with_suffix(".draft")
            compiling = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{torch}/include", source, "-o", draft]
            linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *compiling, *linking], check=True)
            draft.rename(library)
    return library


def environment():
    """The variables with which a new Python process has the device."""
    folders = [str(HERE / "boot"), str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"SIMULATED_CUDA_LIBRARY": str(build()), "PYTHONPATH": os.pathsep.join(folders)}
