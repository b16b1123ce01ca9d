"""Flags, failures, and what the probe does to the processes around it."""

import shlex
import subprocess
import sys
import time

import psutil
import pytest

from wholebatch._errors import InputError
from wholebatch.diagnose import commands


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("command", "argv", "words"),
    [
        (commands.doctor, [], "command to watch"),
        (commands.doctor, ["--steps", "0", "--", "true"], "--steps"),
        (commands.doctor, ["--stpes", "3", "--", "true"], "--stpes"),
        (commands.doctor, ["--timeout", "nan", "--", "true"], "--timeout"),
        (commands.doctor, ["--json", ".", "--", "true"], "--json"),
        (commands.doctor, ["--html", f"{__file__}/report.html", "--", "true"], "--html"),
        (commands.doctor, ["--", "no-such-program"], "no-such-program"),
        (commands.compare, ["python a.py"], "COMMAND B"),
        (commands.compare, ["python 'a.py", "true"], "Command A"),
        (commands.compare, ["true", " "], "Command B"),
    ],
)
def test_bad_flags_are_named(command, argv, words):
    with pytest.raises(InputError, match=words):
        command(argv)


@pytest.mark.parametrize("name", ["doctor", "compare"])
def test_help_needs_no_torch(name):
    code = f"import sys; sys.modules['torch'] = None; from wholebatch.diagnose.commands import *; {name}(['--help'])"
    assert "--json FILE" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize(
    ("code", "words"), [("raise SystemExit(3)", "exited with code 3"), ("pass", "no Python that imported torch")]
)
def test_a_command_that_reaches_no_step_exits_with_2(doctor, code, words):
    report = doctor("python", "-c", code)
    assert (report["code"], report["findings"]) == (2, [])
    assert words in report["error"]


def test_compare_does_not_run_b_after_a_has_failed(tmp_path, capsys):
    assert commands.compare(["false", f"touch {tmp_path}/ran"]) == 2
    assert "Command A exited with code 1" in capsys.readouterr().out
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["doctor", "compare"])
def test_reports_have_no_secret_and_no_folder(tmp_path, name):
    line = "HF_TOKEN=hush MINE='hush hush' /bin/sh -c 'false --api-key hush \"/home/hush hush/train.py\"'"
    reports = tmp_path / "r.json", tmp_path / "r.html"
    words = ["--", *shlex.split(line)] if name == "doctor" else [line, line]
    getattr(commands, name)([f"--json={reports[0]}", f"--html={reports[1]}", *words])
    for report in reports:
        assert "train.py" in report.read_text() and "hush" not in report.read_text()


def test_an_existing_sitecustomize_still_runs_and_torch_stays_unloaded(doctor, script, tmp_path, capsys):
    script("VALUE = 'theirs'", "sitecustomize.py")
    code = "import sys, sitecustomize; print(sitecustomize.VALUE, 'torch' in sys.modules)"
    doctor(f"PYTHONPATH={tmp_path}", "python", "-c", code)
    assert "theirs False" in capsys.readouterr().err


def test_a_timeout_stops_children_in_other_sessions_and_nothing_else(doctor, script, tmp_path):
    stubborn = script(f"""
        import signal, subprocess, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        open({str(tmp_path / "pid")!r}, "w").write(str(child.pid))
        time.sleep(600)
    """)
    with subprocess.Popen(["sleep", "600"]) as bystander:
        report = doctor("python", stubborn, flags=["--timeout", 2])
        survived = bystander.poll() is None
        bystander.kill()
    assert report["code"] == 2 and "--timeout" in report["error"]
    assert survived and not alive((tmp_path / "pid").read_text())


def test_stopping_the_doctor_stops_the_command(tmp_path):
    pid = tmp_path / "pid"
    code = "import sys; from wholebatch.diagnose.commands import doctor; doctor(sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", code, "sh", "-c", f"echo $$ > {pid}; exec sleep 600"]) as process:
        while process.poll() is None and not (pid.exists() and pid.read_text()):
            time.sleep(0.05)
        time.sleep(0.3)
        process.terminate()
    assert not alive(pid.read_text())


def test_the_script_is_stopped_before_it_can_save(doctor, script, tmp_path):
    saved = tmp_path / "saved"
    train = script(f"""
        import signal, torch
        def save(*_):
            open({str(saved)!r}, "w").close()
        signal.signal(signal.SIGTERM, save)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1)) as profiler:
            for _ in range(12):
                model(torch.randn(3, 4)).sum().backward()
                optimizer.step()
                profiler.step()
        save()
    """)
    report = doctor("python", train)
    assert (report["code"], report["steps"], saved.exists()) == (0, 8, False)


def test_forked_ranks_of_a_short_script_with_the_same_rows(doctor, script, tmp_path):
    train = script(f"""
        import torch, torch.distributed as dist
        def train(rank):
            dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
            torch.manual_seed(0)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()]
            for _ in range(4):
                model(torch.randn(3, 4)).sum().backward()
                for optimizer in optimizers:
                    optimizer.step()
            dist.barrier()
        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """)
    report = doctor("python", train)
    assert (report["code"], report["global_batch"], len(report["ranks"])) == (0, 6, 2)
    assert "only 4 steps" in " ".join(report["notes"])
    assert "only 3 rows per step are distinct" in " ".join(report["notes"])
