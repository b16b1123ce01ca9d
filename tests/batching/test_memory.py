"""`memory` bounds what the process really holds, the allocator's waste included."""

import mmap
import subprocess
import sys

import pytest
import torch

from wholebatch.batching import heap, memory

SCRIPT = """
import psutil, torch, wholebatch as wb
from wholebatch.batching.memory import peak

class Spiky(torch.nn.Module):  # Like attention, it makes temporaries as large as what it saves.
    def forward(self, x):
        return (x + 1).softmax(-1).mul(2).sub(1)

model = torch.nn.Sequential(torch.nn.Linear(1, 1024), *[Spiky() for _ in range(6)])
objective = wb.Coupled({"x": lambda model, x: model(x)[:, :4]}, lambda _, batch: batch["x"].std())
wb.Step(model, objective).backward({"x": torch.randn(4, 1)})  # torch sets itself up.
start = psutil.Process().memory_info().rss
step = wb.Step(model, objective, micro_rows=512, memory=start + 5e8)
for _ in range(3):
    step.backward({"x": torch.randn(24_000, 1)})  # All graphs together have 590 MB of tensors.
print(peak(torch.device("cpu")) - start)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_kept_graphs_stay_within_memory_on_the_host():
    assert 2e8 < int(subprocess.check_output([sys.executable, "-c", SCRIPT])) < 5e8


LARGE_LOSS = """
import psutil, torch, wholebatch as wb
from wholebatch.batching.memory import peak

model = torch.nn.Linear(1, 8192)
objective = wb.losses.info_nce(lambda model, x: model(x).tanh())
wb.Step(model, objective).backward({"query": torch.randn(4, 1), "positive": torch.randn(4, 1)})
start = psutil.Process().memory_info().rss
step = wb.Step(model, objective, micro_rows=128, memory=start + 4e8)
step.backward({"query": torch.randn(2048, 1), "positive": torch.randn(2048, 1)})
print(peak(torch.device("cpu")) - start)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_contrastive_loss_holds_little_beside_the_representations_and_their_gradient():
    both = 2 * 2 * 2048 * 8192 * 4
    assert both < int(subprocess.check_output([sys.executable, "-c", LARGE_LOSS])) < 2 * both


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
@pytest.mark.parametrize(("access", "counted"), [(mmap.ACCESS_READ, False), (mmap.ACCESS_COPY, True)])
def test_mapped_weights_count_towards_memory_and_a_mapped_data_set_does_not(tmp_path, access, counted):
    size, cpu = 1 << 30, [torch.device("cpu")]
    with (tmp_path / "mapped").open("w+b") as file:
        file.truncate(size)
        before, files = memory.room(cpu, 2e9), heap.field("/proc/self/status", "RssFile:")
        with mmap.mmap(file.fileno(), size, access=access) as mapped:
            assert not any(mapped[:: mmap.PAGESIZE])
            if (heap.field("/proc/self/status", "RssFile:") - files) * 1024 < 0.9 * size:
                pytest.skip("This folder's files are held in memory.")
            taken = before - memory.room(cpu, 2e9)
    assert taken > 0.8 * size if counted else taken < 0.4 * size
