"""Three complaints in miniature: the gain that `wholebatch doctor` predicts, against the one that its fix brings.

    python benchmarks/diagnosis.py [chunks] [link] [stages]

Each script is diagnosed, given the setting that the fix names, and diagnosed again. Both versions are then timed
without the doctor, by the median interval between their progress lines. `link` needs root.
"""

import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from wholebatch.diagnose.doctor import diagnose

EXAMPLES = Path(__file__).parents[1] / "examples" / "diagnosis"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
SLOW_LINK = ["sh", str(EXAMPLES / "slow_link.sh"), "100mbit", sys.executable]
WARM_UP, STEPS, SECONDS = 2, 20, 6


@dataclass(frozen=True)
class Complaint:
    launcher: list[str]
    script: str
    finding: str
    setting: str
    """A pattern for the number in the finding's fix."""
    flags: Callable[[str], list[str]]


COMPLAINTS = {
    "chunks": Complaint(
        TORCHRUN, "replicas_diverge.py", "tiny-micro-batches", r"size to (\d+)", lambda n: ["--wrapped", "--chunk", n]
    ),
    "link": Complaint(
        SLOW_LINK, "communication_bound.py", "communication-bound", r"Accumulate (\d+)", lambda n: ["--accumulate", n]
    ),
    "stages": Complaint(
        TORCHRUN, "serial_devices.py", "serial-devices", r"into (\d+)", lambda n: ["--micro-batches", n]
    ),
}


def step_seconds(command: list[str]) -> float:
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        lines = (time.perf_counter() for line in process.stdout if line.startswith(b"step"))
        times = []
        for moment in itertools.islice(lines, WARM_UP, WARM_UP + STEPS + 1):
            times.append(moment)
            if moment - times[0] > SECONDS:
                break
        for member in [process, *process.children(recursive=True)]:
            member.kill()
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def measure(name: str) -> str:
    complaint = COMPLAINTS[name]
    faulty = [*complaint.launcher, str(EXAMPLES / "faulty" / complaint.script)]
    before = diagnose(faulty).summary
    finding = next(finding for finding in before.findings if finding.id == complaint.finding)
    flags = complaint.flags(re.search(complaint.setting, finding.fix)[1])
    after = diagnose([*faulty, *flags], steps=4).summary
    slow, fast = step_seconds(faulty), step_seconds([*faulty, *flags])
    gain = slow / fast * after.global_batch / before.global_batch
    cells = [
        name,
        ", ".join(finding.id for finding in before.findings),
        " ".join(flags),
        ", ".join(finding.id for finding in after.findings) or "none",
        f"{before.step_seconds * 1e3:.0f} ms",
        f"{slow * 1e3:.0f} → {fast * 1e3:.0f} ms",
        f"{finding.speedup:.2f}×",
        f"{gain:.2f}×",
        f"{finding.speedup / gain - 1:+.0%}",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Complaint | Findings | Fix | Findings after | Watched step | Step | Predicted | Measured | Off by |")
    print("| --- " * 9 + "|")
    for name in sys.argv[1:] or COMPLAINTS:
        print(measure(name), flush=True)
