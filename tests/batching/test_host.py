"""The memory that is planned for stays within the job's cgroups. The kernel's files are written by the tests."""

import pytest
import torch

from wholebatch.batching import host, memory

GB, NO_LIMIT = 10**9, 9223372036854771712
JOB = "system.slice/slurmstepd.scope/job_7"


def version_2(folder, limit, anon=0, shmem=0, high="max"):
    statistics = f"anon {anon}\nfile {5 * GB}\nshmem {shmem}\nanon_thp 1\n"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.high": high, f"{folder}/memory.stat": statistics}


def version_1(folder, limit, rss=0, inherited=NO_LIMIT):
    statistics = f"cache {5 * GB}\nrss 0\nhierarchical_memory_limit {inherited}\ntotal_rss {rss}\ntotal_shmem 0\n"
    return {f"{folder}/memory.limit_in_bytes": limit, f"{folder}/memory.stat": statistics}


CASES = {
    "no cgroups": ({}, 500 * GB),
    "Slurm limits the job, two levels above the task": (
        {"proc/self/cgroup": f"0::/{JOB}/step_0/task_0"}
        | version_2(f"sys/fs/cgroup/{JOB}", 8 * GB, anon=2 * GB, shmem=GB)
        | version_2(f"sys/fs/cgroup/{JOB}/step_0/task_0", "max", anon=GB)
        | version_2("sys/fs/cgroup/system.slice/slurmstepd.scope/job_8", GB),
        5 * GB,
    ),
    "the ancestor with the larger limit is fuller": (
        {"proc/self/cgroup": "0::/user/job"}
        | version_2("sys/fs/cgroup/user", 64 * GB, anon=61 * GB)
        | version_2("sys/fs/cgroup/user/job", 8 * GB, anon=GB),
        3 * GB,
    ),
    "systemd throttles": (
        {"proc/self/cgroup": "0::/a:b"} | version_2("sys/fs/cgroup/a:b", "max", high=4 * GB),
        4 * GB,
    ),
    "a limit above the machine": ({"proc/self/cgroup": "0::/a"} | version_2("sys/fs/cgroup/a", 900 * GB), 500 * GB),
    "over the limit": ({"proc/self/cgroup": "0::/"} | version_2("sys/fs/cgroup", "max", 2 * GB, high=GB), 0),
    "Slurm with version 1": (
        {"proc/self/cgroup": "5:cpuset:/other\n4:memory:/slurm/uid_1/job_7/step_0\n0::/system.slice"}
        | version_1("sys/fs/cgroup/memory", NO_LIMIT, rss=90 * GB)
        | version_1("sys/fs/cgroup/memory/other", GB)
        | version_1("sys/fs/cgroup/memory/slurm/uid_1/job_7", 8 * GB, rss=2 * GB)
        | version_1("sys/fs/cgroup/memory/slurm/uid_1/job_7/step_0", NO_LIMIT, rss=GB),
        6 * GB,
    ),
    "a container sees its own cgroup as the root": (
        {"proc/self/cgroup": "4:memory:/docker/abc"} | version_1("sys/fs/cgroup/memory", 8 * GB, rss=GB),
        7 * GB,
    ),
    "a container does not see the limited ancestor": (
        {"proc/self/cgroup": "4:memory:/pod/abc"} | version_1("sys/fs/cgroup/memory", NO_LIMIT, GB, inherited=8 * GB),
        7 * GB,
    ),
    "a part of the tree, mounted elsewhere": (
        {
            "proc/self/cgroup": "4:cpu,memory:/docker/abc/job",
            "proc/self/mountinfo": "40 36 0:36 /docker/abc /cgroup/m rw shared:9 - cgroup cgroup rw,cpu,memory",
        }
        | version_1("cgroup/m/job", 8 * GB),
        8 * GB,
    ),
}


def machine(root, files):
    for name, text in (files | {"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {500 * GB // 1024} kB"}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(("files", "expected"), CASES.values(), ids=CASES)
def test_free_memory_is_the_least_that_any_cgroup_of_the_process_has_left(tmp_path, files, expected):
    assert host.free(machine(tmp_path, files)) == expected


def test_the_processes_of_a_job_plan_for_no_more_than_its_limit_together(tmp_path, monkeypatch):
    files = {"proc/self/cgroup": f"0::/{JOB}/step_0"} | version_2(f"sys/fs/cgroup/{JOB}", 8 * GB)
    monkeypatch.setattr(host.free, "__defaults__", (machine(tmp_path, files),))
    monkeypatch.setattr(memory.heap, "idle", lambda: 0)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert GB < memory.room([torch.device("cpu")], None) < 2 * GB
