"""Running a framework on forked ranks, and comparing each of its optimizer steps with one plain pass."""

import copy
import gc
import importlib
import os
import random
import tempfile

import pytest
import ranks
import torch
import toys
import transformers

from wholebatch.distributed.communicator import PeerError

WORLDS = pytest.mark.parametrize("world", [1, 2])
ROWS = 17
"""At 2 rows a batch and 3 batches a step, 2 ranks end with 5 rows: two batches on one rank and one on the other."""


def run(world, function, *args):
    """Frameworks keep global state, so even one rank runs in a process of its own."""
    importlib.import_module("deepspeed")  # Accelerate would import it in every rank.
    return ranks.run(world, _launched, function, args)


def _launched(function, args):
    gc.freeze()  # Trainers collect garbage as they start, which with all frameworks loaded takes a second.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1")
    # On several CPU processes, transformers 5.17 itself resumes onto this device, which `torch.load` does not know.
    torch.serialization.register_package(99, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        return function(*args)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def state(model):
    """The weights and the raw gradients, just before an optimizer step."""
    weights = {name: whole(p) for name, p in model.named_parameters()}
    return weights, {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def plain(twin, weights, loss):
    """The value and the gradients of `loss(twin)` at these weights."""
    twin.load_state_dict(weights, strict=False)
    twin.zero_grad()
    value = loss(twin)
    value.backward()
    return value.item(), state(twin)[1]


def error(found, expected):
    """The largest relative error of any parameter's gradient. A missing one counts as zero."""
    floor = 1e-3 * torch.cat([grad.flatten() for grad in expected.values()]).norm()
    errors = [
        (found.get(name, 0) - expected.get(name, 0)).norm() / expected.get(name, floor).norm().clamp(min=floor)
        for name in {*found, *expected}
    ]
    return torch.stack(errors).max().item()


def global_batches(rows, size, epochs=1):
    return [rows[start : start + size] for start in range(0, len(rows), size)] * epochs


def assert_exact(twin, states, batches, loss, tolerance=1e-5):
    """Returns the plain losses. `loss(model, rows)` is the naive loss of a global batch."""
    assert len(states) == len(batches)
    losses = []
    for index, ((weights, grads), rows) in enumerate(zip(states, batches, strict=True)):
        value, expected = plain(twin, weights, lambda model, rows=rows: loss(model, rows))
        assert error(grads, expected) <= tolerance, f"step {index}: error {error(grads, expected):.2g}"
        losses.append(value)
    return losses


def tagged(rows=ROWS):
    made = toys.examples(random.Random(0), rows)
    for row in made:
        row["labels"][0] = 1
    return made


def tagging(model, rows):
    return toys.plain_tagging(rows)(model)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Record(transformers.TrainerCallback):
    def __init__(self):
        self.states = []

    def on_pre_optimizer_step(self, args, _, control, model, **kwargs):
        self.states.append(state(model))


def arguments(kind=transformers.TrainingArguments, **changes):
    settings = {
        "output_dir": "out",
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 2,
        "train_sampling_strategy": "sequential",
        "optim": "sgd",
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(**settings | changes)


def train(trainer, **options):
    """A copy of the model for plain passes, the state at each optimizer step, and the logged losses."""
    twin, record = copy.deepcopy(trainer.model), Record()
    trainer.add_callback(record)
    trainer.train(**options)
    return twin, record.states, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_trains_exactly(trainer, rows, loss, tolerance=1e-5, twin=None):
    copied, states, logged = train(trainer)
    args = trainer.args
    size = args.per_device_train_batch_size * args.gradient_accumulation_steps * toys.place()[1]
    batches = global_batches(rows, size, int(args.num_train_epochs))
    assert logged == pytest.approx(assert_exact(twin or copied, states, batches, loss, tolerance), rel=tolerance)


def assert_refuses(trainer, fix):
    """Before the first update."""
    with pytest.raises((ValueError, PeerError), match=fix):
        trainer.train()
    assert trainer.state.global_step == 0


def assert_whole_batch_noise(trainer, rows, width=max):
    """NEFTune's noise in every pass is that of `rows` collated as one batch."""
    sizes = []

    def measure(module, args, output):
        if module.training and torch.is_grad_enabled():
            sizes.append((output - module.weight[args[0]]).abs().max().item())

    class Measure(transformers.TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            model.get_input_embeddings().register_forward_hook(measure)  # After NEFTune's.

    trainer.add_callback(Measure())
    trainer.train()
    elements = width(len(row["input_ids"]) for row in rows) * trainer.model.config.hidden_size
    whole = trainer.args.neftune_noise_alpha / elements**0.5
    assert sizes and all(0.85 * whole < size < 1.001 * whole for size in sizes), (sizes, whole)
