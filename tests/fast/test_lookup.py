import pytest
import ranks
import torch
import toys
from torch import nn

import wholebatch as wb


class Tied(nn.Module):
    def __init__(self, tied, **options):
        super().__init__()
        self.table, self.tied = nn.Embedding(200, 3, dtype=torch.float64, **options), tied

    def forward(self, ids):
        states = self.table(ids).mul_(2).sum(1) * self.table(ids[:, 0])
        return (states @ self.table.weight.T if self.tied else states).sin()


def stepped(tied, options, coupled, fast=True):
    """Compares with one plain pass, and returns how many gradients of the whole table the step built."""
    torch.manual_seed(0)
    model, ids = Tied(tied, **options), torch.randint(6, (12, 4), dtype=torch.int32)
    rank, world = toys.place()
    _, expected = toys.reference(model, lambda model: model(ids).sum() / 12)
    objective, share = wb.Mean(lambda model, ids: model(ids).sum(), len), ids.chunk(world)[rank]
    if coupled:
        objective = wb.Coupled({"x": lambda model, ids: model(ids)}, lambda _, batch: batch["x"].sum() / 12)
    step = wb.Step(model, objective, micro_rows=2, fast=fast)
    for _ in range(2):  # The second step starts its reduction early.
        model.zero_grad()
        with torch.autograd.profiler.profile() as profile:
            step.backward({"x": share} if coupled else share)
        assert not model.table.weight.grad.is_sparse and "forward" not in vars(model.table)
        toys.assert_same(toys.gradients(model), expected)
    return sum(event.name == "aten::embedding_dense_backward" for event in profile.function_events)


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"padding_idx": -197}])
@pytest.mark.parametrize("tied", [False, True])
def test_only_the_first_pass_builds_a_gradient_of_the_whole_table(tied, options, coupled):
    assert stepped(tied, options, coupled) == 2
    assert stepped(tied, options, coupled, fast=False) == 12


def test_on_two_processes_the_last_pass_does_too():
    assert ranks.run(2, stepped, False, {}, True) == [4, 4]


def test_a_hook_on_the_table_gets_dense_gradients():
    model, seen = Tied(False), []
    model.table.weight.register_hook(lambda grad: seen.append(grad.is_sparse))
    wb.Step(model, wb.Mean(lambda model, ids: model(ids).sum(), len), micro_rows=1).backward(torch.ones(3, 2).long())
    assert seen == [False] * 3
