"""Whatever a watched command writes, the disk is afterwards as it was: with overlays, and with seccomp as in Docker."""

import contextlib
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

ROTATING = Path(__file__).with_name("rotating.py")
WHOLEBATCH = [sys.executable, "-m", "wholebatch"]


def may_mount():
    return (
        shutil.which("setpriv") and not subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode
    )


def without_mounting():
    return ["setpriv", "--bounding-set=-all", *WHOLEBATCH] if may_mount() else WHOLEBATCH


@pytest.fixture(params=["overlay", "seccomp"])
def wholebatch(request):
    if request.param == "overlay" and not may_mount():
        pytest.skip("overlays need the right to mount")
    return WHOLEBATCH if request.param == "overlay" else without_mounting()


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder, with the output of an earlier run."""
    for name in ("out/checkpoint-9/model.pt", "out/train.log", "out/config.json", "notes.txt"):
        (tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "home" / name).write_text(name)
    (tmp_path / "home/latest").symlink_to("out/checkpoint-9")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home"


def content(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }


def run(*words):
    return subprocess.run(words, capture_output=True, text=True)


def start(wholebatch, line):
    """The doctor on a shell line, once that has printed `ready` and waits for a line of input."""
    words = [*wholebatch, "doctor", "--", "sh", "-ec", f"{line}; echo ready; read line"]
    process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert process.stderr.readline() == b"ready\n"
    return process


WRITES = """
    import logging, mmap, multiprocessing, os, shutil, sqlite3, tempfile
    from pathlib import Path

    with open("notes.txt", "r+b") as notes, mmap.mmap(notes.fileno(), 0) as mapped:
        mapped[:1] = b"N"
        assert notes.read() == b"Notes.txt"
    Path("out/config.json").write_text("other")
    logging.FileHandler("out/train.log").emit(logging.makeLogRecord({"msg": "more"}))
    os.write(os.open("latest/model.pt", os.O_WRONLY), b"through a link")
    os.write(os.open(f"/proc/self/fd/{os.open('notes.txt', os.O_RDONLY)}", os.O_WRONLY), b"through a descriptor")
    os.truncate("notes.txt", 1)
    os.chmod("notes.txt", 0o600)
    os.utime(os.open("notes.txt", os.O_RDONLY), (0, 0))
    try:
        os.link("notes.txt", "twin")
    except OSError:
        shutil.copy("notes.txt", "twin")
    Path("twin").write_text("through a hard link")
    with open("out/draft", "w") as draft:
        os.replace("out/draft", "out/renamed while open")
    os.replace("out/renamed while open", "out/config.json")
    os.makedirs("out/staging/deep")
    Path("out/staging/deep/file").write_text("new")
    os.rename("out/staging", "out/checkpoint-10")
    assert Path("out/checkpoint-10/deep/file").read_text() == "new"
    os.rename("out/checkpoint-9", "out/old")
    assert Path("out/old/model.pt").stat().st_size
    Path("out/old/model.pt").write_text("under another name")
    os.mkdir("out/checkpoint-9")
    os.rename("out/train.log", "out/train.log.1")
    os.remove("latest")
    os.symlink("out/checkpoint-10", "latest")
    sqlite3.connect("out/new.db").executescript("create table t (x); insert into t values (1)")
    with multiprocessing.Manager() as manager:
        manager.list().append(tempfile.mkstemp())
    assert os.system("echo more >> out/train.log; echo new > new.log; rm -r out/checkpoint-9") == 0
    shutil.rmtree("out")
    os.mkdir("out")
    open("out/train.log", "x").write("anew")
    Path("out/last").touch()
    print("all written")
"""


def test_no_way_of_writing_lasts(wholebatch, home, script):
    before = content(home)
    assert "all written" in (said := run(*wholebatch, "doctor", "--", "python", script(WRITES)).stderr), said
    assert content(home) == before
    assert not list((home.parent / "tmp").iterdir())


def test_a_database_is_updated_in_a_copy_or_else_the_command_is_stopped(wholebatch, home):
    with contextlib.closing(sqlite3.connect("runs.db")) as database:
        database.execute("create table t (x)")
    code = "import sqlite3; sqlite3.connect('runs.db').execute('drop table t')"
    before, said = content(home), run(*wholebatch, "doctor", "--", "python", "-c", f"{code}; print('went', 'on')")
    assert content(home) == before
    if wholebatch is WHOLEBATCH and may_mount():
        assert "went on" in said.stderr
    else:
        assert f"{home}/runs.db" in said.stdout.replace("\n", "") and "went on" not in said.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_doctor_that_is_ended_half_way_leaves_nothing(wholebatch, home, number):
    before = content(home)
    with start(wholebatch, "trap 'echo > out/saved; exit' TERM; rm notes.txt; mkdir out/checkpoint-1") as process:
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        process.wait()
        while any(member.is_running() and member.status() != psutil.STATUS_ZOMBIE for member in family):
            psutil.wait_procs(family, timeout=0.1)
    assert content(home) == before
    assert not list((home.parent / "tmp").iterdir())


def test_a_real_run_in_the_same_folder_keeps_what_it_writes_meanwhile(wholebatch, home):
    line = "mkdir out/checkpoint-1; cd out; touch checkpoint-1/model.pt checkpoint-1/own a.log"
    with start(wholebatch, line) as process, open("out/a.log", "w", buffering=1) as log:
        Path("out/checkpoint-1").mkdir(exist_ok=True)
        for name in ("checkpoint-1/model.pt", "train.log", "b.log"):
            Path("out", name).write_text("real\n")
        log.write("real\n")
        process.communicate(b"\n")
    real = {str(path) for path in Path("out").rglob("*") if path.is_file() and path.read_text() == "real\n"}
    assert real == {"out/checkpoint-1/model.pt", "out/train.log", "out/a.log", "out/b.log"}
    assert not Path("out/checkpoint-1/own").exists()


def test_a_download_stays_in_its_cache_but_nothing_beside_it(wholebatch, home):
    (home / "hf/hub").mkdir(parents=True)
    run(*wholebatch, "doctor", "--", "HF_HOME=hf", "touch", "hf/hub/model", "hf/output")
    assert set(Path("hf").rglob("*")) == {Path("hf/hub"), Path("hf/hub/model")}


def test_writes_can_be_allowed(home):
    run(*WHOLEBATCH, "doctor", "--allow-writes", "--", "rm", "notes.txt")
    assert not Path("notes.txt").exists()


def test_nothing_runs_where_the_kernel_has_no_sandbox(home):
    said = run("setarch", "--uname-2.6", *without_mounting(), "doctor", "--", "rm", "notes.txt")
    assert (said.returncode, Path("notes.txt").exists()) == (2, True)
    assert "--allow-writes" in said.stderr


def test_a_python_that_a_service_starts_outside_the_sandbox_is_stopped(home):
    words = [*WHOLEBATCH, "doctor", "--", "sh", "-c", 'echo "$WHOLEBATCH_PROBE"; echo "$PYTHONPATH"; read line']
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        variables = {name: process.stderr.readline().decode().strip() for name in ("WHOLEBATCH_PROBE", "PYTHONPATH")}
        subprocess.run([sys.executable, "-c", "import os; os.remove('notes.txt')"], env=os.environ | variables)
        assert b"srun" in process.stdout.read()
    assert Path("notes.txt").exists()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    subprocess.run([sys.executable, ROTATING, "40", "plain", "trainer", "lightning"], cwd=folder, check=True)
    names = {path.name for path in folder.rglob("*")}
    assert {"step-40.pt", "checkpoint-40", "epoch=0-step=40.ckpt"} <= names and "checkpoint-20" not in names
    return folder


def test_finished_runs_that_rotate_their_checkpoints_are_diagnosed_and_stay_as_they_were(
    wholebatch, finished, monkeypatch, tmp_path
):
    """Each of the three saves and rotates in each of its four steps, and the doctor stops the last in its third."""
    monkeypatch.chdir(finished)
    before, report = content(finished), tmp_path / "report.json"
    run(*wholebatch, "doctor", "--json", report, "--", "python", ROTATING, "4", "plain", "trainer", "lightning")
    assert content(finished) == before
    assert [json.loads(report.read_text())[key] for key in ("error", "steps")] == [None, 8]


def test_compare_leaves_a_finished_run_as_it_was(finished, monkeypatch):
    monkeypatch.chdir(finished)
    before, line = content(finished), f"rm -r trainer && python {ROTATING} 4 plain"
    assert re.search("^same$", run(*WHOLEBATCH, "compare", line, line).stdout, re.MULTILINE)
    assert content(finished) == before
