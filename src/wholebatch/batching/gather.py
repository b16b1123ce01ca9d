"""Joining every process's rows of a stream into the global batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from wholebatch.batching import pytree
from wholebatch.distributed.communicator import Communicator


@dataclass
class Gathered:
    value: Any
    own: slice
    """This process's rows."""
    rows: int


@dataclass
class _Outline:
    """A process's rows of a stream without their tensors."""

    tree: Any
    shapes: dict[pytree.Path, tuple[torch.Size, torch.dtype]]
    lists: dict[pytree.Path, Any]
    rows: int


def gather(local: Mapping[str, Any], comm: Communicator, place: Callable[[str], torch.device]) -> dict[str, Gathered]:
    """Each stream that any process has, in rank order, with other dimensions padded by zeros on the right.

    `place` gives each stream's device. A value of None stands for no rows. Ends with an exchange or with the
    collectives that follow one.
    """
    columns = {name: pytree.by_row(tree) for name, tree in local.items()}
    if comm.size == 1:
        sizes = {name: max(map(len, columns[name].values()), default=0) for name in local}
        return {name: Gathered(tree, slice(0, sizes[name]), sizes[name]) for name, tree in local.items()}
    everyone = comm.all_gather_or_raise({name: _outline(tree, columns[name]) for name, tree in local.items()})
    nothing = _Outline(None, {}, {}, 0)
    outlines = {
        name: [theirs.get(name, nothing) for theirs in everyone]
        for name in dict.fromkeys(name for theirs in everyone for name in theirs)
    }
    stacks: dict[str, dict[pytree.Path, Tensor]] = {}
    for name, ranks in outlines.items():
        filled = _filled(ranks)
        pytree.same_paths([{**outline.shapes, **outline.lists} for outline in filled])
        stacks[name] = {}
        for path in filled[0].shapes:
            shapes, dtypes = zip(*(outline.shapes[path] for outline in filled), strict=True)
            size, dtype = (comm.size, *pytree.widest(shapes, path)), reduce(torch.promote_types, dtypes)
            stack = stacks[name][path] = torch.zeros(size, dtype=dtype, device=comm.comm_device(place(name)))
            if ranks[comm.rank].rows:
                stack[comm.rank][pytree.corner(columns[name][path].shape)] = torch.as_tensor(columns[name][path])
    comm.all_gather_or_raise(None)  # Whoever could not allocate says so here.
    with comm.timer("communication"):
        for stack in (stack for stream in stacks.values() for stack in stream.values()):
            comm.gather_(stack)
    return {name: _join(ranks, stacks.pop(name), comm.rank, place(name)) for name, ranks in outlines.items()}


def _outline(tree: Any, columns: Mapping[pytree.Path, Any]) -> _Outline:
    arrays = {path: torch.as_tensor(leaf) for path, leaf in columns.items() if hasattr(leaf, "ndim")}
    hollow = pytree.fresh(pytree.fill(tree, dict.fromkeys(columns, torch.zeros(()))), torch.device("cpu"))
    shapes = {path: (tensor.shape, tensor.dtype) for path, tensor in arrays.items()}
    lists = {path: leaf for path, leaf in columns.items() if path not in arrays}
    return _Outline(hollow, shapes, lists, max(map(len, columns.values()), default=0))


def _filled(ranks: list[_Outline]) -> list[_Outline]:
    """The outlines that say what the stream looks like. An empty share often has other shapes and types."""
    return [outline for outline in ranks if outline.rows] or [max(ranks, key=lambda outline: outline.tree is not None)]


def _join(ranks: list[_Outline], stacks: dict[pytree.Path, Tensor], rank: int, device: torch.device) -> Gathered:
    filled = _filled(ranks)
    joined: dict[pytree.Path, Any] = {
        path: [item for outline in filled for item in outline.lists[path]] for path in filled[0].lists
    }
    for path, stack in stacks.items():
        sizes = [outline.shapes[path][0][0] if outline.rows else 0 for outline in ranks]
        even = all(size == stack.shape[1] for size in sizes)
        rows = stack.flatten(0, 1) if even else torch.cat([part[:n] for part, n in zip(stack, sizes, strict=True)])
        joined[path] = rows.to(device)
    start = sum(outline.rows for outline in ranks[:rank])
    tree = pytree.fill(pytree.fresh(filled[0].tree, device), joined)
    return Gathered(tree, slice(start, start + ranks[rank].rows), sum(outline.rows for outline in ranks))
