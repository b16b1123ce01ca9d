import pytest
from torch import nn

from wholebatch.swaps import swapped


def test_attributes_items_and_properties_are_undone_after_an_error():
    layer, table = nn.ReLU(), {"kept": 1}
    before = dict(vars(layer))
    swaps = [(layer, "forward", abs), (layer, "forward", len), (layer, "inplace", True), (layer, "__class__", nn.SiLU)]
    with pytest.raises(ZeroDivisionError), swapped([*swaps, (table, "kept", 2), (table, "new", 3)]):
        assert (layer.forward, layer.inplace, type(layer), table) == (len, True, nn.SiLU, {"kept": 2, "new": 3})
        raise ZeroDivisionError
    assert (vars(layer), type(layer), table) == (before, nn.ReLU, {"kept": 1})
