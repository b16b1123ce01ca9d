"""The tape: passes that read from each other, and what a replay starts from."""

import pytest
import torch
import toys
from torch import nn

import wholebatch as wb
from wholebatch.batching.budget import MemoryBudget, MicroBatch
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.distributed import engine_for
from wholebatch.schedule import Tape
from wholebatch.stateful import StatefulLayers

# Each pass continues the states of the passes that it names. The last has two parents, and the first two readers.
PARENTS = [(), (0,), (0,), (1, 2)]


def recurrent():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Dropout(0.3)).double()


def segment(model, x, *parents):
    state = model(x + sum(parent["state"] for parent in parents))
    return {"state": state, "loss": state.square().sum()}


def plain_tree(model, inputs):
    torch.manual_seed(1)
    done = []
    for x, parents in zip(inputs, PARENTS, strict=True):
        done.append(segment(model, x, *(done[parent] for parent in parents)))
    return sum(outputs["loss"] for outputs in done)


def micro(x):
    return MicroBatch("", x, list(range(len(x))), 0, len(x), 1)


def on_tape(model, order, memory=None, scaler=None):
    engine = engine_for(model, None, scaler)
    budget = MemoryBudget(model, None, None, memory)
    budget.begin(engine.devices)
    layers = StatefulLayers(engine, MicroBatcher(budget, engine.comm, False), "exact")
    layers.begin(None)
    with engine.step(budget.shrink, True), engine.reducing():
        order(tape := Tape(engine, budget, layers))
        tape.verify()


def tree(inputs, fn=segment, keep=()):
    def order(tape):
        torch.manual_seed(1)
        nodes = []
        for at, (x, parents) in enumerate(zip(inputs, PARENTS, strict=True)):
            nodes.append(tape.forward(fn, micro(x), reads=[nodes[parent] for parent in parents], keep=at in keep))
        for node in reversed(nodes):
            tape.backward(node, {("loss",): 1.0})

    return order


@pytest.mark.parametrize(("memory", "keep", "calls"), [(None, (), 4), (1, (), 8), (1, (0, 3), 6), (1, (1,), 7)])
def test_passes_that_read_from_others_are_exact_whether_kept_or_replayed(memory, keep, calls):
    model, inputs, seen = recurrent(), torch.randn(4, 5, 3).double(), []
    _, expected = toys.reference(model, lambda model: plain_tree(model, inputs))
    on_tape(model, tree(inputs, lambda *args: seen.append(None) or segment(*args), keep), memory)
    toys.assert_same(toys.gradients(model), expected)
    assert len(seen) == calls


def test_a_gradient_that_crosses_passes_is_scaled_once():
    model, inputs = recurrent(), torch.randn(4, 5, 3).double()
    _, expected = toys.reference(model, lambda model: 256 * plain_tree(model, inputs))
    on_tape(model, tree(inputs), memory=1, scaler=torch.amp.GradScaler("cpu", init_scale=256))
    toys.assert_same(toys.gradients(model), expected)


def test_a_backward_before_that_of_a_reader_is_refused():
    def order(tape):
        parent = tape.forward(segment, micro(torch.ones(1, 3).double()))
        tape.forward(segment, micro(torch.ones(1, 3).double()), reads=[parent])
        tape.backward(parent)

    with pytest.raises(RuntimeError, match="after that of every pass that read from it"):
        on_tape(recurrent(), order)


def test_a_replay_has_the_autocast_state_of_its_first_pass():
    model, seen = nn.Linear(3, 3), []

    def order(tape):
        with torch.autocast("cpu", torch.bfloat16):
            node = tape.forward(lambda model, x: seen.append(model(x)) or seen[-1], micro(torch.ones(2, 3)))
        tape.backward(node, {(): 1.0})

    on_tape(model, order, memory=1)
    assert [output.dtype for output in seen] == [torch.bfloat16] * 2
    assert model.bias.grad.tolist() == [2] * 3


class Counting(nn.Linear):
    """It counts its rows in a buffer. With `feedback`, its output depends on that count."""

    def __init__(self, size, feedback):
        super().__init__(3, 2, dtype=torch.float64)
        self.register_buffer("rows", torch.zeros(size), persistent=False)
        self.feedback = feedback

    def forward(self, x):
        self.rows += len(x)
        return super().forward(x) * (self.rows[0].item() if self.feedback else 1)


@pytest.mark.parametrize(("size", "feedback"), [(1, True), (1, False), (100_000, False)])
def test_a_replay_starts_from_the_buffers_of_its_first_pass_and_does_not_move_them(size, feedback):
    model, x = Counting(size, feedback), torch.randn(12, 3).double()
    _, expected = toys.reference(model, lambda model: torch.cat([model(part) for part in x.split(3)]).std())
    objective = wb.Coupled({"x": lambda model, x: model(x)}, lambda model, batch: batch["x"].std())
    wb.Step(model, objective, micro_rows=3, memory=1, batch_norm="per-pass").backward({"x": x})
    toys.assert_same(toys.gradients(model), expected)
    assert model.rows.unique().tolist() == [12]


def test_a_replay_that_differs_in_one_row_of_many_is_refused():
    def encode(model, x):
        x[17] *= 1 + torch.is_grad_enabled()
        return model(x)

    objective = wb.Coupled({"x": encode}, lambda model, batch: batch["x"].std())
    with pytest.raises(RuntimeError, match="replay of stream 'x' differs"):
        wb.Step(nn.Linear(3, 512), objective, micro_rows=256, memory=1).backward({"x": torch.randn(512, 3)})
