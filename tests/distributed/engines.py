"""A model under each engine, beside a plain float64 twin that gives the truth."""

import contextlib
import copy
import functools
import gc
import importlib
import os
import sys

import ranks
import torch
import torch.distributed as dist
import toys
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import wholebatch as wb

ZERO = {
    "zero0": {"stage": 0},
    "zero1": {"stage": 1},
    "zero2": {"stage": 2},
    "zero3": {"stage": 3},
    "zero1-offload": {"stage": 1, "offload_optimizer": {"device": "cpu"}},
    "zero2-offload": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "zero3-offload": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}},
}
# So small that even a toy's parameters are released after each use, and are reduced in several buckets.
TIGHT = {"reduce_bucket_size": 50, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
PROCESSES = {"fsdp": 2, "fsdp-3": 3, "fsdp-2x2": 4} | dict.fromkeys(ZERO, 2)
_SLOW_IMPORTS = ("torch.", "deepspeed.", "transformers.", "peft.", "wholebatch.")


def import_deepspeed():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    from wholebatch.distributed.zero_internals import skip_compiling

    skip_compiling()
    return deepspeed


def run_each(engine, cases):
    """Every `case(engine)` in one group of processes, since starting a group takes longer than a case."""

    def each(engine):
        for case in cases:
            try:
                _seeded(engine, case)
            except Exception as error:
                error.add_note(f"In {case}")
                raise
            dist.barrier()

    run(engine, each)


def run(engine, case, last=False):
    """Each rank's `case(engine)`. `last` says that the processes can no longer reach each other afterwards."""
    if engine in ZERO:
        import_deepspeed()
    return forked(PROCESSES[engine], lambda: _seeded(engine, case), barrier=not last)


def forked(world, function, **options):
    """`ranks.run`. The engines import for seconds as they start, so later ranks inherit what these had to import."""

    def run():
        gc.freeze()  # DeepSpeed collects garbage a dozen times as it starts.
        return function(), list(sys.modules)

    results, modules = zip(*ranks.run(world, run, timeout=240, **options), strict=True)
    for name in modules[0]:
        if name.startswith(_SLOW_IMPORTS):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    return list(results)


def _seeded(engine, case):
    torch.manual_seed(0)
    return case(engine)


@functools.cache
def mesh(engine):
    if engine == "fsdp-2x2":
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return init_device_mesh("cpu", (dist.get_world_size(),))


def blocks(model):
    return [module for module in model.modules() if isinstance(module, nn.Sequential)]


class Sharded:
    """FSDP2 on each of `units(model)`, and then on the root unless that is a mere container."""

    tolerance = 1e-9

    def __init__(self, engine, model, units=blocks, ignored=(), **options):
        self.twin, self.model, self.module = copy.deepcopy(model).double(), model, model
        ignored = {model.get_parameter(name) for name in ignored}
        for unit in [*units(model), *([] if isinstance(model, nn.ModuleDict) else [model])]:
            fully_shard(unit, mesh=mesh(engine), ignored_params=ignored, **options)
        assert any(isinstance(module, FSDPModule) for module in model.modules())
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def weights(self):
        return {name: whole(p.detach()) for name, p in self.module.named_parameters()}

    def update(self):
        """Take an SGD step, and return the gradient that it used."""
        found = {name: p.grad if p.grad is None else whole(p.grad) for name, p in self.module.named_parameters()}
        self.optimizer.step()
        self.optimizer.zero_grad()
        return found


class Zero:
    """DeepSpeed computes in fp32 at most, and shows its gradient only by how it changes the weights."""

    tolerance = 1e-4

    def __init__(self, engine, model, units=None, ignored=(), decay=0.0, rate=1.0, **config):
        self.deepspeed, self.module = import_deepspeed(), model.float()
        self.twin, self.rate = copy.deepcopy(model).double(), rate
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=rate, weight_decay=decay)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 3,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            **config,
            "zero_optimization": ZERO[engine] | TIGHT | config.get("zero_optimization", {}),
        }
        self.model = self.deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def weights(self):
        found = {}
        for name, parameter in self.module.named_parameters():
            master = self.deepspeed.utils.safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
            if hasattr(self.model.optimizer, "fp32_groups"):  # Stage 0 in fp16.
                master = self.model.optimizer.fp32_groups[0][len(found)].detach()
            elif master is None:
                with self.deepspeed.zero.GatheredParameters(parameter):
                    master = parameter.detach().clone()
            found[name] = master.double()
        return found

    def update(self):
        before = self.weights()
        self.model.step()
        return {name: (before[name] - after) / self.rate for name, after in self.weights().items()}


def under(engine, model, **options):
    return (Zero if engine in ZERO else Sharded)(engine, model, **options)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).double().clone()


def truth(held, loss):
    """The value and gradients of `loss` on the plain twin, at the present weights."""
    with torch.no_grad():
        for name, weight in held.weights().items():
            held.twin.get_parameter(name).copy_(weight)
    return toys.reference(held.twin, loss)


def assert_close(found, expected, tolerance):
    """Per parameter, with `check`'s floor. A parameter without a gradient may have zeros."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * torch.cat([grad.flatten() for grad in expected.values() if grad is not None]).norm()
    for name, grad in expected.items():
        if grad is None:
            assert found[name] is None or not found[name].any(), name
        else:
            assert found[name] is not None, name
            error = (found[name] - grad).norm() / max(grad.norm(), floor)
            assert error <= tolerance, f"{name}: relative error {error:.2g}"


def assert_exact(held, objective, cases, tolerance=None, **limits):
    """For each `(share, plain loss)`: the same loss and gradient. The last is evaluated too."""
    step, tolerance = wb.Step(held.model, objective, **limits), tolerance or held.tolerance
    for batch, plain in cases:
        loss, expected = truth(held, plain)
        if batch is cases[-1][0]:
            assert abs(step.evaluate(batch).loss / loss - 1) <= tolerance
        assert abs(step.backward(batch).loss / loss - 1) <= tolerance
        assert_close(held.update(), expected, tolerance)
    return step
