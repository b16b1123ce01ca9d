"""The doctor on unmodified scripts: each fault is named first, and a healthy script gets no finding."""

import shutil
import subprocess
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "diagnosis"
FAULTY, HEALTHY = EXAMPLES / "faulty", EXAMPLES / "healthy"
TORCHRUN = ["torchrun", "--standalone", "--nproc-per-node", "2"]

pytestmark = pytest.mark.alone  # The doctor's findings rest on shares of time.


def test_gradient_caching_on_an_unwrapped_model_with_chunks_of_one(doctor, two_ranks):
    report = doctor(*two_ranks, FAULTY / "replicas_diverge.py", flags=["--steps", 3])
    assert (report["code"], report["ids"]) == (1, ["replicas-diverge", "tiny-micro-batches"])
    for rank in report["ranks"]:  # a replay is recomputation, not more rows
        assert (rank["passes"], rank["rows"], rank["collectives"]) == (64, 64, 0)
        assert rank["seconds"]["recomputation"] > rank["seconds"]["forward"] / 10


def test_sync_every_micro_batch(doctor, two_ranks):
    report = doctor(*two_ranks, FAULTY / "sync_every_micro_batch.py")
    assert (report["ids"], report["global_batch"]) == (["sync-every-micro-batch"], 2 * 4 * 16)
    gradient = 4 * (64 * 256 + 256 + 256 + 1)
    assert [(rank["collectives"], rank["bytes"]) for rank in report["ranks"]] == [(4, 4 * gradient)] * 2


def test_a_slow_link_is_not_a_slow_backward(doctor):
    tools = all(map(shutil.which, ["ip", "tc", "unshare", "nsenter"]))
    if not tools or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("network namespaces need root, iproute2 and util-linux")
    command = ["sh", EXAMPLES / "slow_link.sh", "50mbit", "python", FAULTY / "communication_bound.py"]
    report = doctor(*command, flags=["--steps", 3])
    assert report["ids"] == ["communication-bound"]
    assert max(rank["bandwidth"] for rank in report["ranks"]) * 8 == pytest.approx(50e6, rel=0.4)


def test_tiny_micro_batches(doctor):
    report = doctor("python", FAULTY / "tiny_micro_batches.py")
    assert report["ids"] == ["tiny-micro-batches"]
    assert report["ranks"][0]["scaling"]["speedup"] > 2


def test_padding(doctor):
    report = doctor("python", FAULTY / "padding.py")
    assert report["ids"] == ["padding"]
    assert (report["ranks"][0]["tokens"], report["ranks"][0]["padded_tokens"]) == (96, 960)


def test_input_bound_names_the_line(doctor):
    report = doctor("python", FAULTY / "input_bound.py")
    assert report["ids"] == ["input-bound"]
    assert "input_bound.py:17 in __getitem__" in report["findings"][0]["evidence"]


def test_the_straggler_is_the_rank_that_does_not_wait(doctor):
    report = doctor(*TORCHRUN, FAULTY / "straggler.py", flags=["--steps", 4])
    assert (report["ids"], report["findings"][0]["rank"]) == (["straggler"], 1)
    first, second = (rank["seconds"] for rank in report["ranks"])
    assert first["waiting"] > 0.1 > first["backward"]
    assert second["backward"] > 0.1 > second["waiting"]


def test_slow_backward_names_the_operator(doctor):
    report = doctor("python", FAULTY / "slow_backward.py", flags=["--steps", 4])
    assert report["ids"] == ["slow-backward"]
    assert "SelectBackward0" in report["findings"][0]["evidence"]
    assert "unbind" in report["findings"][0]["fix"]


def test_stages_that_take_turns_are_not_replicas(doctor, two_ranks):
    report = doctor(*two_ranks, FAULTY / "serial_devices.py", flags=["--steps", 4])
    assert (report["ids"], report["global_batch"]) == (["serial-devices"], 4096)


def test_ready_twice_explains_the_crash(doctor, two_ranks):
    report = doctor(*two_ranks, FAULTY / "ready_twice.py")
    assert (report["code"], report["ids"]) == (2, ["ready-twice"])
    assert "`shared." in report["findings"][0]["evidence"]
    assert "use_reentrant=False" in report["findings"][0]["fix"]


@pytest.mark.parametrize(
    ("launcher", "name", "ranks", "passes", "rows"),
    [
        (["python"], "plain.py", 1, 1, 32),
        (None, "fsdp.py", 2, 2, 64),
        (["python"], "trainer.py", 1, 1, 16),
        (["ACCELERATE_USE_CPU=1", *TORCHRUN], "accelerate_loop.py", 2, 4, 64),
        (["python"], "lightning_module.py", 2, 2, 32),
        (["DS_ACCELERATOR=cpu", *TORCHRUN], "deepspeed_engine.py", 2, 2, 32),
        (None, "whole_batch.py", 2, 4, 128),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_healthy_script_gets_no_finding(doctor, two_ranks, launcher, name, ranks, passes, rows):
    report = doctor(*(launcher or two_ranks), HEALTHY / name)
    assert (report["code"], report["findings"], report["steps"]) == (0, [], 8)
    assert ([rank["passes"] for rank in report["ranks"]], report["global_batch"]) == ([passes] * ranks, rows)
    for rank in report["ranks"]:
        assert all(rank["seconds"][phase] > 0 for phase in ("data", "forward", "backward", "optimizer"))
        assert (rank["seconds"]["communication"] > 0) == (ranks > 1)
    if name in ("plain.py", "whole_batch.py"):
        assert report["ranks"][0]["seconds"]["recomputation"] > 0
