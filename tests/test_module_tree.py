from torch import nn

from wholebatch import module_tree


def test_walks_equal_those_of_torch():
    shared, tied = nn.Linear(2, 2, bias=False), nn.Linear(2, 2)
    tied.weight = shared.weight
    model = nn.Sequential(nn.ModuleDict({"a": shared, "b": None, "c": nn.BatchNorm1d(2)}), tied, shared)
    model.parts = nn.ParameterList([nn.Parameter(shared.weight.detach())])
    assert module_tree.modules(model) == list(model.modules())
    assert list(map(id, module_tree.parameters(model))) == list(map(id, model.parameters()))
