"""Communication, and faults on one process of several."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
import toys
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from wholebatch.distributed import replicas


def squares(model, x):
    return model(x).square().sum()


def reductions():
    replicas.BUCKET_BYTES, events, reduce = 1, [], dist.all_reduce
    dist.all_reduce = lambda tensor, **options: events.append(tensor.numel()) or reduce(tensor, **options)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5), nn.Linear(5, 6)).double()
    model[0].register_forward_hook(lambda _, x, y: y.register_hook(lambda _: events.append("first layer")) and None)
    step, x = wb.Step(DistributedDataParallel(model), wb.Mean(squares, len), micro_rows=1), torch.randn(9, 3).double()
    _, expected = toys.reference(model, lambda model: squares(model, x) / 9)
    for _ in range(3):
        events.clear()
        model.zero_grad()
        step.backward(x.split([7, 2])[toys.place()[0]])
        toys.assert_same(toys.gradients(model), expected)
    return events, sum(p.numel() for p in model.parameters())


def test_one_reduction_per_step_which_overlaps_the_last_backward_pass():
    for (events, size), passes in zip(ranks.run(2, reductions), (7, 2), strict=True):
        assert sum(event for event in events if event != "first layer") == size
        assert events[: passes - 1] == ["first layer"] * (passes - 1)
        assert events[passes - 1 :].index("first layer") >= 4


def changing_graphs():
    """A layer is used a varying number of times under re-entrant checkpointing, and another only by some rows."""

    def total(model, x):
        hidden = model["in"](x)
        for _ in range(depth):
            hidden = checkpoint(model["shared"], hidden, use_reentrant=True)
        return hidden.square().sum() + (model["rare"](x[x[:, 0] > 1]).sum() if (x[:, 0] > 1).any() else 0)

    replicas.BUCKET_BYTES = 1
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("in", "rare", "shared")}).double()
    step = wb.Step(model, wb.Mean(total, len), micro_rows=2)
    for depth in (1, 1, 3, 0, 2, 4):  # noqa: B007
        x = torch.randn(7, 3).double()
        _, expected = toys.reference(model, lambda model, x=x: total(model, x) / 7)
        model.zero_grad()
        step.backward(x.chunk(2)[toys.place()[0]])
        toys.assert_same(toys.gradients(model), expected)


def test_gradients_that_come_late_twice_or_on_one_rank_only():
    assert ranks.run(2, changing_graphs) == [None, None]


def wrapped_towers_in_a_subgroup():
    rank, group = dist.get_rank(), dist.new_group([1, 2])
    if rank:
        plain, x = nn.ModuleDict({"tower": nn.Linear(3, 2)}).double(), torch.randn(4, 3).double()
        model = nn.ModuleDict({"tower": DistributedDataParallel(plain.tower, process_group=group, static_graph=True)})
        _, expected = toys.reference(plain, lambda model: squares(model.tower, x) * model.tower.in_features / 4)
        objective = wb.Mean(lambda model, x: squares(model.tower, x) * model.tower.in_features, len)
        wb.Step(model, objective, micro_rows=1, group=group).backward(x.split([3, 1])[rank - 1])
        toys.assert_same(toys.gradients(plain), expected)
        return type(model.tower)


def test_ddp_inside_the_tree_and_a_group_that_is_not_the_world():
    assert ranks.run(3, wrapped_towers_in_a_subgroup) == [None, DistributedDataParallel, DistributedDataParallel]


def raising():
    """Rank 1 raises at each place where a user's code runs, and the step works again afterwards."""
    messages, armed = [], set()

    def trap(place, value):
        if place in armed and toys.place()[0] == 1:
            raise KeyError(place)
        return value

    def encode(model, x):
        y = trap("forward", model(x))
        if y.requires_grad:
            y.register_hook(lambda grad: trap("backward", grad))
        return y

    model, rows = nn.Linear(3, 2), wb.Rows(torch.randn(4, 3), lambda rows: trap("collate", torch.stack(rows)))
    mean = wb.Mean(lambda model, x: encode(model, x).sum(), lambda x: trap("other", len(x)))
    coupled = wb.Coupled({"x": encode}, lambda model, batch: trap("other", batch["x"].sum()))
    for objective, batch in ((mean, rows), (coupled, {"x": rows})):
        step = wb.Step(model, objective, micro_rows=2, memory=1)
        for place in ("collate", "forward", "other", "backward"):
            armed.clear()
            step.backward(batch)
            before = toys.gradients(model)
            armed.add(place)
            with pytest.raises((KeyError, RuntimeError)) as caught:
                step.backward(batch)
            toys.assert_same(toys.gradients(model), before, tolerance=0)
            messages.append(str(caught.value))
    return messages


def test_an_error_on_one_rank_is_shown_on_all_and_adds_nothing():
    first, second = ranks.run(2, raising)
    assert second == ["'collate'", "'forward'", "'other'", "'backward'"] * 2
    assert first == [f"Rank 1 failed: KeyError: {message}" for message in second]


class Hungry(torch.autograd.Function):
    """Reserves 1 GB for each row, on its way forward or back. It touches none of it."""

    @staticmethod
    def forward(ctx, x, when):
        ctx.when = when
        ctx.save_for_backward(torch.empty(len(x) * (when == "forward") << 30, dtype=torch.uint8))
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        torch.empty(len(grad) * (ctx.when == "backward") << 30, dtype=torch.uint8)
        return grad, None


def address_space():
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def short_of_memory(kind, when, gigabytes):
    sizes, rank = [], toys.place()[0]

    def encode(model, x):
        sizes.append(len(x))
        return Hungry.apply(model(x), when if rank else "never")

    model, x = nn.Linear(3, 2).double(), torch.randn(16, 3).double()
    mean = wb.Mean(lambda model, x: encode(model, x).exp().sum(), len)
    coupled = wb.Coupled({"x": encode}, lambda model, batch: batch["x"].exp().sum() / 16)
    step = wb.Step(model, mean if kind == "mean" else coupled, micro_rows=8)
    batch = x.chunk(2)[rank] if kind == "mean" else {"x": x.chunk(2)[rank]}
    _, expected = toys.reference(model, lambda model: 3 * model(x).exp().sum() / 16)
    model(x).exp().sum().div(16).backward()
    inherited, ballast = address_space(), []
    while (used := address_space()) < inherited + (1 << 26):  # Use up the free heap that earlier tests left.
        ballast.append(torch.empty(1 << 26, dtype=torch.uint8))
    resource.setrlimit(resource.RLIMIT_AS, (used + int(gigabytes * 2**30), resource.RLIM_INFINITY))
    try:
        step.backward(batch)
    except RuntimeError as error:
        return str(error)
    sizes.clear()
    step.backward(batch)
    toys.assert_same(toys.gradients(model), expected)
    return max(sizes)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["mean", "coupled"])
def test_out_of_memory_shrinks_the_passes_keeps_earlier_gradients_and_is_remembered(kind, when):
    assert ranks.run(2, short_of_memory, kind, when, 2.9) == [8, 2]
    assert all("allocate memory" in error for error in ranks.run(2, short_of_memory, kind, when, 0.9))


def test_a_launcher_without_a_process_group_is_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match=r"wholebatch\.init"):
        wb.Step(toys.Tagger(), toys.tagging())


def different_models():
    with pytest.raises(ValueError, match="differ in bias"):
        wb.Step(nn.Linear(2, 2, bias=bool(toys.place()[0])), toys.tagging())


def test_models_that_differ_between_ranks_are_refused():
    assert ranks.run(2, different_models) == [None, None]


SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["numpy", "transformers", "peft", "datasets", "rich", "jinja2", "safetensors"]))
import torch, wholebatch as wb

torch.manual_seed(0)
model, data = torch.nn.Linear(3, 1).double().to(wb.init()), torch.randn(11, 3).double()
step = wb.Step(model, wb.Mean(lambda model, x: model(x).square().sum(), len))
wb.losses.causal_lm()
optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
for batch in wb.Batches(data, size=5, collate=torch.stack):
    losses.append(round(step.backward(batch).loss, 10))
    optimizer.step()
    optimizer.zero_grad()
sys.stdout.write(f"{losses}\\n")
"""


def test_one_file_gives_one_curve_under_python_and_torchrun_with_only_torch(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=localhost", "--nproc-per-node=2"]
    alone, together = (
        subprocess.run([sys.executable, *launcher, script], capture_output=True, text=True, check=True).stdout
        for launcher in ([], torchrun)
    )
    assert alone.count(",") == 2 and together == alone * 2
