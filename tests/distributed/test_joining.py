"""Whatever starts several processes, they join or are refused. One process in an allocation is left alone."""

import ctypes
import os
import pty
import random
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import jobs
import pytest
import torch
import torch.distributed as dist
import toys
from jobs import srun

import wholebatch as wb
from benchmarks import two_hosts
from wholebatch.distributed import launch, network, placement, rendezvous
from wholebatch.errors import InputError
from wholebatch.training import processes

MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
SBATCH = {"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_LOCALID": 0}
SHELL = srun(0, 4) | {"SLURM_PTY_PORT": 1}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2}
KUBEFLOW = {"PET_NNODES": 2, "PET_NODE_RANK": 1}


def mpirun(rank, size):
    return {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": size, "PMIX_RANK": rank}


def hydra(rank, size):
    return {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALRANKID": rank}


@pytest.fixture
def given(monkeypatch):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(jobs.LAUNCHERS)}
    monkeypatch.setattr(dist, "is_initialized", lambda: False)  # An earlier test may have left a group of one.
    return lambda variables: monkeypatch.setattr(os, "environ", kept | {k: str(v) for k, v in variables.items()})


ALONE = {
    "sbatch": SBATCH | MASTER,
    "salloc": {"SLURM_NTASKS": 4},
    "salloc's interactive step": SHELL | {"SLURM_STEP_NUM_TASKS": 1, "SLURM_STEP_ID": 4294967290},
    "an interactive srun shell": SHELL,
    "that shell, where MPI is the default": SHELL | {"PMI_RANK": 0, "PMI_SIZE": 4},
    "a job array": SBATCH | {"SLURM_ARRAY_TASK_ID": 3, "SLURM_ARRAY_TASK_COUNT": 8},
    "srun -n 1 in a larger job": srun(0, 1) | {"SLURM_NTASKS": 4},
    "separate experiments": srun(1, 2) | MASTER | {"WORLD_SIZE": 1},
    "mpirun -n 1": mpirun(0, 1),
    "a LoRA rank": {"RANK": 16},
    "empty variables": {"RANK": "", "WORLD_SIZE": "", "LOCAL_RANK": -1},
}


@pytest.mark.parametrize("variables", ALONE.values(), ids=ALONE)
def test_one_process_trains_alone(given, variables):
    given(variables)
    assert wb.init().type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert wb.Step(torch.nn.Linear(1, 1), wb.Mean(lambda model, x: x.sum(), len)).evaluate(torch.ones(3)).loss == 1


SEVERAL = {
    "srun": (srun(0, 2), 0, 2),
    "srun, without the step's variables": (SBATCH | {"SLURM_PROCID": 3}, 3, 4),
    "srun from an interactive shell": (SHELL | srun(1, 2), 1, 2),
    "srun, and the size from the job script": (srun(1, 2) | {"WORLD_SIZE": 2}, 1, 2),
    "torchrun under srun, in another order": (srun(1, 2) | TORCHRUN, 0, 2),
    "another launcher under srun": (srun(1, 2) | {"RANK": 9, "WORLD_SIZE": 16}, 9, 16),
    "Open MPI under Slurm": (srun(0, 1) | mpirun(3, 4), 3, 4),
    "MPICH under Slurm": (srun(1, 2) | hydra(3, 4), 3, 4),
    "Kubeflow, whose WORLD_SIZE counts GPUs": (KUBEFLOW | {"RANK": 1, "WORLD_SIZE": 16}, 1, 2),
    "torchrun under Kubeflow": (KUBEFLOW | TORCHRUN, 0, 2),
}


@pytest.mark.parametrize(("variables", "rank", "size"), SEVERAL.values(), ids=SEVERAL)
def test_one_of_several_processes_never_trains_alone(given, variables, rank, size):
    given(variables)
    assert (placement.placement().rank, placement.placement().size) == (rank, size)
    with pytest.raises(RuntimeError, match=r"wholebatch\.init\(\) first.*WORLD_SIZE=1"):
        wb.Step(toys.Tagger(), toys.tagging())
    with pytest.raises(InputError, match=r"export MASTER_ADDR=.*WORLD_SIZE=1"):
        wb.init()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (MASTER | {"WORLD_SIZE": 2}, "RANK is not set"),
        (SBATCH | MASTER | {"WORLD_SIZE": 4}, "RANK is not set"),
        (MASTER | {"RANK": 1}, "WORLD_SIZE is not"),
        ({"RANK": 1, "LOCAL_RANK": 1}, "WORLD_SIZE is not"),
        ({"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}, "without MASTER_PORT"),
        (MASTER | {"RANK": 2, "WORLD_SIZE": 2}, "RANK must be a whole number below 2"),
        (MASTER | {"RANK": 0, "WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
        (MASTER | srun(1, 2) | {"RANK": 0, "WORLD_SIZE": 2}, "Unset RANK"),
        ({"PMIX_RANK": 1}, "WORLD_SIZE is not set"),
        ({"PET_NNODES": "1:4"}, "torchrun"),
    ],
)
def test_variables_that_do_not_add_up_are_refused(given, variables, message):
    given(variables)
    with pytest.raises(InputError, match=message):
        wb.init()


@pytest.mark.parametrize(("typed", "size"), [(True, 1), (False, 4)])
def test_a_command_typed_in_an_srun_shell_is_alone_even_with_a_master_address(typed, size):
    def script(_):
        child, _terminal = pty.fork()
        if child:
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        if typed and (command := os.fork()):
            os._exit(os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
        if typed:
            os.setpgid(0, 0)
        os._exit(placement.placement().size)

    assert jobs.run([SHELL | MASTER], script)[0].code == size


@pytest.mark.parametrize(
    ("variables", "nproc", "count"),
    [
        (SBATCH, None, 8),
        (srun(1, 2), None, 1),
        (srun(1, 2), 4, 4),
        ({"RANK": 1, "WORLD_SIZE": 2}, 2, 2),
        ({"RANK": 0, "WORLD_SIZE": 1}, 2, 2),
        (KUBEFLOW | {"PET_NPROC_PER_NODE": "auto"}, None, 8),
        (KUBEFLOW | {"PET_NPROC_PER_NODE": 2}, None, 2),
        (TORCHRUN, None, 1),
        (TORCHRUN, 2, 1),
    ],
)
def test_the_processes_that_a_command_starts_with_8_gpus(given, monkeypatch, variables, nproc, count):
    given(variables)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert processes.to_start(nproc) == count


def test_nproc_that_contradicts_torchrun_is_refused(given):
    given(TORCHRUN)
    with pytest.raises(InputError, match="--nproc 4 does nothing here"):
        processes.to_start(4)


def train(_):
    wb.init()
    model, rows = toys.Tagger(), toys.examples(random.Random(0), 7)
    wb.Step(model, toys.tagging()).backward(toys.collate(rows[dist.get_rank() :: dist.get_world_size()]))
    toys.assert_same(toys.gradients(model), toys.reference(model, toys.plain_tagging(rows))[1])
    print("exact", *(os.environ.get(name) for name in ["RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", network.VARIABLE]))


def last_lines(ended):
    return [(process.code, process.output.splitlines()[-1]) for process in ended]


@pytest.mark.parametrize("launcher", [srun, mpirun, hydra])
def test_tasks_join_and_get_the_gradient_of_the_whole_batch(launcher):
    meeting = jobs.meeting()
    ended = jobs.run([meeting | launcher(rank, 2) for rank in range(2)], train)
    assert last_lines(ended) == [(0, "exact 0 0 2 None"), (0, "exact 1 1 2 None")]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (["ab", "ab"], ["0", "1"]),
        (["a", "b"], ["0", "0"]),
        (["a", "a"], "no GPU of its own"),
        (["a", ""], "no GPU that"),
    ],
)
def test_each_task_takes_a_gpu_of_its_own(visible, expected):
    def script(rank):
        gpus = visible[rank]
        torch.cuda.is_available, torch.cuda.device_count = gpus.__len__, gpus.__len__
        torch.cuda.current_device = lambda: 0
        torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=gpus[index])
        torch.cuda.set_device, launch._backend = lambda device: None, lambda device: "gloo"
        assert wb.init() == wb.init() and str(wb.init().index) == os.environ["LOCAL_RANK"]
        print(wb.init().index)

    meeting = jobs.meeting()
    found = last_lines(jobs.run([meeting | srun(rank, 2) for rank in range(2)], script))
    if isinstance(expected, str):
        assert all(code == 1 and expected in line for code, line in found)
    else:
        assert found == [(0, index) for index in expected]


def test_a_process_that_never_comes_is_an_error_after_the_timeout():
    [ended] = jobs.run(jobs.by_hand(2)[:1], lambda _: wb.init(timeout=1))
    assert ended.code == 1 and "not all came within 1 s" in ended.output


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        [ended] = jobs.run(jobs.by_hand(2, MASTER_PORT=taken.getsockname()[1])[:1], lambda _: wb.init(timeout=5))
    assert ended.code == 1 and "Choose another MASTER_PORT" in ended.output


def test_a_first_machine_that_calls_itself_localhost_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(rendezvous, "REACH_SECONDS", 0.3)
    [ended] = jobs.run(jobs.by_hand(2, TORCHELASTIC_USE_AGENT_STORE=True)[1:], train)
    assert ended.code == 1 and "--local-addr" in ended.output and network.VARIABLE in ended.output


@pytest.fixture(scope="module")
def hosts():
    with ExitStack() as stack:
        try:
            names = stack.enter_context(two_hosts.hosts("1gbit"))
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("Network namespaces need root, `ip` and `tc`.")
        yield names


def on_two_hosts(hosts, name, variables=(), first_master=two_hosts.ADDRESSES[0]):
    """Ranks 0 and 1 on one host and rank 2 on the other, both of which have this name."""

    def script(rank):
        libc = ctypes.CDLL(None)
        with Path("/run/netns", hosts[rank // 2]).open() as namespace:
            assert libc.setns(namespace.fileno(), 0) == libc.unshare(0x04000000) == 0  # CLONE_NEWUTS
        socket.sethostname(name)
        train(rank)

    environments = jobs.by_hand(3, MASTER_ADDR=two_hosts.ADDRESSES[0], **dict(variables))
    for environment in environments[:2]:
        environment["MASTER_ADDR"] = first_master
    return last_lines(jobs.run(environments, script))


@pytest.mark.parametrize(("name", "master"), [("localhost", "127.0.1.1"), ("nothing.invalid", two_hosts.ADDRESSES[0])])
def test_hosts_whose_names_resolve_to_loopback_or_nothing_connect(hosts, name, master):
    found = on_two_hosts(hosts, name, first_master=master)
    assert found == [(0, "exact 0 0 2 wire"), (0, "exact 1 1 2 wire"), (0, "exact 2 0 1 wire")]


@pytest.mark.parametrize("interface", ["lo", "eth9", None])
def test_an_interface_that_cannot_work_or_be_found_is_refused_on_every_rank(hosts, monkeypatch, interface):
    monkeypatch.setattr(network, "_interface_with", lambda address: None)
    found = on_two_hosts(hosts, "localhost", {network.VARIABLE: interface} if interface else {})
    assert all(code == 1 and network.FIX in line for code, line in found)
