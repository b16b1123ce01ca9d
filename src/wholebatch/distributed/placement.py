"""Which process of how many this one is, by the variables of whatever started it."""

import os
from contextlib import suppress
from dataclasses import dataclass

from wholebatch.errors import LaunchError

ALONE_FIX = "If each process is meant to train a model of its own, set WORLD_SIZE=1."

# A variable that only that launcher sets, and those of the rank and the size. They come before Slurm's, since `mpirun`
# starts its own daemons with `srun`.
_MPI = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE"),
]
_MASTERS = [("MASTER_ADDR", "MASTER_PORT"), ("PET_MASTER_ADDR", "PET_MASTER_PORT")]
_SPECIAL_STEPS = 0xFFFFFFF0  # From here on, Slurm's step ids mean the batch script, salloc's shell and the like.


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    source: str = "WORLD_SIZE"
    """The variable that gives the size."""

    def __str__(self) -> str:
        return f"This is one of {self.size} processes ({self.source}={os.environ.get(self.source)})"


def placement() -> Placement:
    """RANK and WORLD_SIZE decide. What is missing of them comes from `srun`, `mpirun` or Kubeflow."""
    if kubeflow := _kubeflow():
        return kubeflow
    if not _has("WORLD_SIZE"):
        # RANK by itself may as well be a script's LoRA rank.
        launched = _has("MASTER_ADDR") or (_has("LOCAL_RANK") and os.environ.get("RANK") != "0")
        if (tasks := _tasks()) is None and launched and os.environ.get("RANK", "").isdecimal():
            raise LaunchError("RANK is set but WORLD_SIZE is not. Set it to the number of processes in the job.")
        return tasks or Placement()
    if (size := _number("WORLD_SIZE")) == 1:
        return Placement()
    tasks = None if _has("RANK") and _has("TORCHELASTIC_RUN_ID") else _tasks()
    if tasks is None or tasks.size != size:
        if not _has("RANK"):
            raise LaunchError(
                f"WORLD_SIZE is {size} but RANK is not set. Start the processes with torchrun, or give each its RANK, "
                f"from 0. A script then joins them with wholebatch.init(). {ALONE_FIX}"
            )
        return _read("RANK", "WORLD_SIZE")
    if tasks.rank and _has("RANK") and not _number("RANK"):
        raise LaunchError(
            f"RANK is 0 in task {tasks.rank} of {size}, as when a job script sets it once for all tasks. Unset RANK."
        )
    return _read("RANK", "WORLD_SIZE") if _has("RANK") else tasks


def master(place: Placement) -> tuple[str, int]:
    """Where the processes meet. It is never guessed, since the tasks of one `srun` may be separate experiments."""
    if names := next((pair for pair in _MASTERS if all(map(_has, pair))), None):
        return os.environ[names[0]], _number(names[1], below=1 << 16)
    missing = " and ".join(name for name in _MASTERS[0] if not _has(name))
    slurm = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
    raise LaunchError(
        f"{place}, but without {missing} they cannot find each other. Give every process the first one's host and a "
        f"free port: `export MASTER_ADDR={slurm if place.source.startswith('SLURM') else 'FIRST_HOST'} "
        f"MASTER_PORT=29500`. {ALONE_FIX}"
    )


def _kubeflow() -> Placement | None:
    """It sets torchrun's flags as variables. Until that has run, RANK counts machines and WORLD_SIZE may not."""
    if not _has("PET_NNODES") or _has("LOCAL_RANK") or os.environ.get("WORLD_SIZE") == "1":
        return None
    if os.environ["PET_NNODES"].rpartition(":")[2] == "1":
        return Placement()
    if ":" in os.environ["PET_NNODES"] or not _has("PET_NODE_RANK"):
        raise LaunchError(
            f"This is an elastic job (PET_NNODES={os.environ['PET_NNODES']}). Start it with torchrun. {ALONE_FIX}"
        )
    return _read("PET_NODE_RANK", "PET_NNODES")


def _tasks() -> Placement | None:
    for mark, rank, size in _MPI:
        if _has(mark):
            return _read(rank, size)
    if _has("SLURM_PROCID"):
        return _slurm()
    if _has("PMI_SIZE"):
        return _read("PMI_RANK", "PMI_SIZE")
    # PMIx puts no size into the environment.
    sized = _has("PMIX_RANK") and _has("WORLD_SIZE") and not _has("RANK")
    return _read("PMIX_RANK", "WORLD_SIZE") if sized or (_number("PMIX_RANK") and not _has("WORLD_SIZE")) else None


def _slurm() -> Placement | None:
    """SLURM_NTASKS is what the job may start. A batch script or a shell has it too, and is one process."""
    size = "SLURM_STEP_NUM_TASKS" if _has("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    if not _number("SLURM_PROCID"):
        steps = [os.environ.get(name, "") for name in ("SLURM_STEP_ID", "SLURM_STEPID")]
        in_step = size != "SLURM_NTASKS" or any(step.isdecimal() and int(step) < _SPECIAL_STEPS for step in steps)
        # Of `srun -n 8 --pty bash`, one shell lives. A real step that it starts inherits SLURM_PTY_PORT.
        in_shell = _has("SLURM_PTY_PORT") and (not _has("MASTER_ADDR") or _typed_in_a_shell())
        if in_shell or not in_step or not _has(size):
            return None
    return _read("SLURM_PROCID", size)


def _typed_in_a_shell() -> bool:
    with suppress(OSError), open("/dev/tty", "rb"):
        return os.getpgrp() != os.getsid(0)  # Only an interactive shell gives each command a process group.
    return False


def _read(rank: str, size: str) -> Placement:
    if absent := [name for name in (rank, size) if not _has(name)]:
        raise LaunchError(
            f"A launcher has started several processes, but {absent[0]} is not set. Give each its RANK, from 0, and "
            f"the WORLD_SIZE. {ALONE_FIX}"
        )
    return Placement(_number(rank, below=_number(size)), _number(size), size)


def _has(name: str) -> bool:
    return bool(os.environ.get(name))


def _number(name: str, below: int | None = None) -> int:
    """0 if the variable is not set."""
    text = os.environ.get(name, "").strip() or "0"
    if not text.isdecimal() or (below is not None and int(text) >= below):
        raise LaunchError(f"{name} must be a whole number{'' if below is None else f' below {below}'}, not {text!r}.")
    return int(text)
