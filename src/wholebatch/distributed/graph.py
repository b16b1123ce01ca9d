"""What a backward pass will reach."""

from collections.abc import Iterable, KeysView

from torch import Tensor
from torch.autograd.graph import Node


def nodes_behind(tensors: Iterable[Tensor]) -> KeysView[Node]:
    """The nodes that a backward pass from these tensors runs, in an order that depends only on the graph's shape."""
    pending = [tensor.grad_fn for tensor in tensors]
    found: dict[Node, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found[node] = None
            pending += [parent for parent, _ in node.next_functions]
    return found.keys()


def leaves_of(nodes: Iterable[Node]) -> list[Tensor]:
    """The tensors to whose `.grad` these nodes add."""
    return [node.variable for node in nodes if hasattr(node, "variable")]
