"""One rank fails in the middle of a pass, and stays alive. No other may be left waiting."""

import random
import subprocess
import sys
import time

import pytest
import ranks
import torch
import toys
from distributed import engines

import wholebatch as wb
from wholebatch.distributed import alarm


def exhaust(_=None):
    torch.empty(1 << 50)


def failing(engine, fault, phase):
    """This rank's error, and how long it took to come."""

    def total(model, micro):
        states = model.mix(model.embed(micro["input_ids"]))
        if toys.place()[0] == 1 and phase == "forward":
            fault()
        elif toys.place()[0] == 1:
            states.register_hook(fault)
        return model.head(model.mix(states)).sum()

    step = wb.Step(engines.under(engine, toys.Tagger()).model, wb.Mean(total, toys.tagging_count), micro_rows=2)
    start, alarm.GRACE_SECONDS = time.monotonic(), 0.3
    with pytest.raises(Exception) as caught:
        step.backward(toys.collate(toys.examples(random.Random(0), 4)))
    return caught.type, str(caught.value), time.monotonic() - start


@pytest.mark.parametrize(
    ("engine", "phase"), [("fsdp-2x2", "forward"), ("fsdp", "backward"), ("zero2", "backward"), ("zero3", "forward")]
)
def test_every_rank_is_told_what_to_set_when_one_runs_out_of_memory(engine, phase):
    for kind, message, seconds in engines.run(engine, lambda engine: failing(engine, exhaust, phase), last=True):
        assert kind is torch.OutOfMemoryError and "micro_tokens" in message and seconds < 20


def test_every_rank_shows_the_first_error():
    found = engines.run("fsdp-3", lambda engine: failing(engine, lambda: {}["spam"], "forward"), last=True)
    assert found[1][0] is KeyError
    assert found[0][1] == found[2][1] == "Rank 1 failed: KeyError: 'spam'"


def shrinking(engine):
    def total(model, micro):
        if toys.place()[0] == 1 and len(micro["labels"]) > 2:
            exhaust()
        return toys.tagging_total(model, micro)

    rows = toys.examples(random.Random(0), 10)
    case = toys.collate(rows[5:] if toys.place()[0] else rows[:5]), toys.plain_tagging(rows)
    held = engines.under(engine, toys.Tagger())
    _, expected = engines.truth(held, case[1])
    wb.Step(held.model, wb.Mean(total, toys.tagging_count)).backward(case[0])
    engines.assert_close(held.update(), expected, held.tolerance)
    with pytest.raises(ValueError, match="Pass no `scaler`"):
        wb.Step(held.model, toys.tagging(), scaler=torch.amp.GradScaler("cpu"))


def test_zero_1_recovers_from_running_out_of_memory():
    engines.run("zero1", shrinking)


def bad_count(engine):
    held = engines.under(engine, toys.Tagger())
    step = wb.Step(held.model, wb.Mean(toys.tagging_total, lambda micro: 1 - 2 * toys.place()[0]))
    with pytest.raises(Exception, match="A count must be finite and not negative"):
        step.backward(toys.collate(toys.examples(random.Random(0), 4)))
    engines.assert_exact(held, toys.tagging(), [toys.mean_case(random.Random(0))])


def test_an_error_before_the_first_pass_leaves_the_processes_connected():
    engines.run("fsdp", bad_count)


def second_pass_fails(engine):
    def total(model, micro):
        passes.append(micro)
        return toys.tagging_total(model, micro) / (len(passes) != 2 or {}["spam"])

    held, passes = engines.under(engine, toys.Tagger()), []
    step = wb.Step(held.model, wb.Mean(total, toys.tagging_count), micro_rows=2)
    batch = toys.collate(toys.examples(random.Random(0), 4))
    with pytest.raises(KeyError):
        step.backward(batch)
    assert all(grad is None or not grad.any() for grad in held.update().values())
    if engine == "zero2":
        with pytest.raises(RuntimeError, match="cannot be taken back"):
            step.backward(batch)
    else:
        engines.assert_exact(held, toys.tagging(), [toys.mean_case(random.Random(0))])


@pytest.mark.parametrize("engine", ["fsdp", "zero1", "zero2"])
def test_a_part_of_a_failed_step_is_never_applied(engine):
    engines.run(engine, second_pass_fails)


def no_memory_for_a_bucket():
    class Short(torch.overrides.TorchFunctionMode):
        failed = False

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.cat and len(args[0]) == 5 and toys.place()[0] == 1 and not self.failed:
                self.failed = True  # The model has five parameters.
                exhaust()
            return function(*args, **kwargs or {})

    model, rows = toys.Tagger(), toys.examples(random.Random(0), 8)
    step = wb.Step(model, toys.tagging())
    with Short() as short:
        step.backward(toys.collate(rows[toys.place()[0] :: 2]))
    toys.assert_same(toys.gradients(model), toys.reference(model, toys.plain_tagging(rows))[1])
    return short.failed


def test_a_step_is_redone_when_a_rank_has_no_memory_for_its_reduction():
    assert ranks.run(2, no_memory_for_a_bucket, timeout=30) == [False, True]


def test_a_plain_model_imports_neither_engine():
    script = (
        "import sys, torch, wholebatch as wb\n"
        "wb.Step(torch.nn.Linear(1, 1), wb.Mean(lambda m, x: m(x).sum(), len)).backward(torch.ones(2, 1))\n"
        "assert not {'deepspeed', 'torch.distributed.fsdp'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
