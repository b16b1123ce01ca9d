"""A process fails outside a step. No launcher helps, and all must end with the first error."""

import os
import sys
import threading
import time

import jobs
import psutil
import pytest
import torch
import torch.distributed as dist

import wholebatch as wb
from wholebatch.distributed import alarm, watchdog


@pytest.fixture(autouse=True)
def _as_under_nccl(monkeypatch):
    def destroy(own=dist.destroy_process_group):
        print("destroys")
        dist.barrier()
        own()

    monkeypatch.setattr(dist, "destroy_process_group", destroy)
    monkeypatch.setattr(watchdog, "STOP_SECONDS", 3.0)


def wait_as_under_nccl():
    """A closed connection does not end this."""
    threading.Event().wait()


@pytest.mark.parametrize("culprit", [0, 2])
def test_an_uncaught_error_ends_every_rank_wherever_it_waits(culprit):
    def script(rank):
        step = wb.Step(torch.nn.Linear(1, 1).to(wb.init()), wb.Mean(lambda model, x: model(x).sum(), len))
        step.backward(torch.ones(2, 1))
        if rank == culprit:
            raise KeyError("in the optimizer")
        wait_as_under_nccl() if rank == 1 else step.backward(torch.ones(2, 1))

    for rank, ended in enumerate(jobs.run(jobs.by_hand(3), script)):
        assert ended.code == 1 and "destroys" not in ended.output and "KeyError: 'in the optimizer'" in ended.output
        assert ("Traceback" in ended.output) == (rank == culprit)
        assert rank == culprit or f"Rank {culprit} failed" in ended.output


def test_an_exit_on_one_rank_waits_for_no_other(monkeypatch):
    monkeypatch.setattr(alarm, "GRACE_SECONDS", 0.3)

    def script(rank):
        wb.init()
        dist.barrier()
        sys.exit(3) if rank else dist.barrier()

    ended = jobs.run(jobs.by_hand(2), script)
    assert [process.code for process in ended] == [1, 3] and not any("destroys" in each.output for each in ended)


def test_ranks_that_finish_together_destroy_the_group(monkeypatch):
    monkeypatch.setattr(alarm, "GRACE_SECONDS", 60)
    ended = jobs.run(jobs.by_hand(2), lambda rank: wb.init())
    assert [(process.code, process.output.splitlines()[-1]) for process in ended] == [(0, "destroys")] * 2


@pytest.mark.parametrize("last", [0, 1])
def test_a_rank_may_go_on_alone_after_the_others_have_finished(tmp_path, last):
    def script(rank):
        wb.init()
        (tmp_path / str(rank)).write_text(str(os.getpid()))
        dist.barrier()
        while rank == last and alive(int((tmp_path / str(1 - last)).read_text())):
            time.sleep(0.05)
        time.sleep(0.6 if rank == last else 0)

    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for ended in jobs.run(jobs.by_hand(2), script):
        assert ended.code == 0 and not any(word in ended.output for word in ("destroys", "error", "TCPStore"))


@pytest.mark.parametrize("later_group", [False, True])
def test_the_timeout_bounds_a_collective(monkeypatch, later_group):
    monkeypatch.setattr(watchdog, "STOP_SECONDS", 0.5)

    def script(rank):
        wb.init(timeout=2)
        group = dist.new_group() if later_group else None
        wait_as_under_nccl() if rank else dist.barrier(group)

    assert all(ended.code == 1 and "2000ms" in ended.output for ended in jobs.run(jobs.by_hand(2), script))
