"""Real process groups for tests: `run(world, function, *args)` returns each rank's result."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def run(world, function, *args, timeout=120, barrier=True):
    """Call `function(*args)` on `world` forked gloo ranks. Any rank's error, or a hang, fails the test."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            context.Process(target=_rank, args=(rank, world, folder, timeout, barrier, function, args))
            for rank in range(world)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(process.is_alive() for process in processes):
            if any(process.exitcode for process in processes):
                break
            time.sleep(0.01)
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        errors = sorted(folder.glob("*.error"), key=lambda file: file.stat().st_mtime_ns)
        assert not errors, f"rank {errors[0].stem} failed:\n{errors[0].read_text()}"
        assert codes == [0] * world, f"exit codes {codes}, where None is a hang"
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world)]


def _rank(rank, world, folder, timeout, barrier, function, args):
    try:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        dist.init_process_group(
            "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world, timeout=timedelta(0, timeout)
        )
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        if barrier:
            dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)
