"""Half precision and loss scales. A lost or doubled factor is an error of 0.5 or more; rounding is far below."""

import random

import pytest
import ranks
import torch
import toys
from distributed import engines
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

import wholebatch as wb

BF16, FP16 = 0.1, 0.02  # The tolerances of `Step.check`.


def cases(count=2):
    generator = random.Random(3)
    return [toys.coupled_case(generator) for _ in range(count)]


def bf16_policy(engine):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    held = engines.under(engine, toys.Towers().float(), mp_policy=policy)
    step = engines.assert_exact(held, toys.matching(), cases(), BF16, micro_rows=2)
    rows = toys.collate(toys.examples(random.Random(toys.place()[0]), 3))
    report = step.check({"query": rows, "doc": rows, "target": torch.arange(3)})
    assert report.ok and report.tolerance == BF16


def grad_scaler(engine):
    model = toys.Towers().float()
    policy = MixedPrecisionPolicy(param_dtype=torch.float16, reduce_dtype=torch.float32)
    held = engines.under(engine, model, mp_policy=policy, ignored=["scale", "bias"])
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    encoders = {side: lambda model, micro, side=side: model(side, micro).float() for side in ("query", "doc")}
    step = wb.Step(model, wb.Coupled(encoders, toys.matching_loss), micro_rows=2, scaler=scaler)
    for batch, plain in cases():
        _, expected = engines.truth(held, plain)
        step.backward(batch)
        engines.assert_close({name: grad / 256 for name, grad in held.update().items()}, expected, FP16)


def settings_of_the_user(engine):
    held = engines.under(engine, toys.Towers(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    held.model.set_gradient_divide_factor(7.0)
    held.model.set_requires_gradient_sync(False)
    if hasattr(held.model, "set_manual_backward_finalization"):
        held.model.set_manual_backward_finalization(True)
    engines.assert_exact(held, toys.matching(), cases(), micro_rows=2)


def many_small_bf16_parts():
    held = engines.under("fsdp", nn.Linear(1, 2, bias=False).bfloat16())
    objective = wb.Mean(lambda model, micro: model(micro).float().sum(), len)
    wb.Step(held.model, objective, micro_rows=1).backward(torch.ones(512, 1).bfloat16())
    return held.update()["weight"].flatten().tolist()


def test_fsdp_sums_bf16_shards_in_fp32():
    assert ranks.run(1, many_small_bf16_parts) == [[1, 1]]


def test_fsdp():
    engines.run_each("fsdp", [bf16_policy, grad_scaler, settings_of_the_user])


def twice_before_a_step(engine, tolerance, **config):
    held = engines.under(engine, toys.Towers(), rate=0.01, **config)
    step = wb.Step(held.model, toys.matching(), micro_rows=5)
    (first, one), (second, two) = cases()
    for _ in range(2):
        _, expected = engines.truth(held, lambda model: one(model) + two(model))
        step.backward(first)
        step.backward(second)
        engines.assert_close(held.update(), expected, tolerance)


def fp16(engine):
    # DeepSpeed asks for a CPU with fp16 instructions, which torch does not need.
    engines.import_deepspeed().get_accelerator().is_fp16_supported = lambda: True
    twice_before_a_step(engine, FP16, fp16={"enabled": True, "initial_scale_power": 8})


def bf16_summed_in_fp32(engine):
    twice_before_a_step(engine, BF16, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})


def fp16_autocast(engine):
    def total(model, micro):
        assert model(micro).dtype == torch.float16
        return toys.tagging_total(model, micro)

    held = engines.under(engine, toys.Tagger(), torch_autocast={"enabled": True, "dtype": "float16"})
    step = wb.Step(held.model, wb.Mean(total, toys.tagging_count), micro_rows=2)
    batch, plain = toys.mean_case(random.Random(0))
    _, expected = engines.truth(held, plain)
    for _ in range(6):  # Until the scale no longer overflows.
        step.backward(batch)
        found = held.update()
        if any(change.any() for change in found.values()):
            break
    engines.assert_close(found, expected, FP16)


@pytest.mark.parametrize("engine", ["zero0", "zero1", "zero2", "zero3"])
def test_zero(engine):
    engines.run_each(engine, [fp16, fp16_autocast, *([] if engine == "zero0" else [bf16_summed_in_fp32])])
