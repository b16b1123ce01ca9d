"""Joining every process's rows of a stream into the global batch, and handing back their gradient."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from wholebatch.batching import columns, memory, pytree, shares
from wholebatch.batching.columns import Columns
from wholebatch.distributed.communicator import Communicator


@dataclass
class Gathered:
    columns: Columns
    own: slice
    """Where this process's rows are in the global batch."""
    rows: int


class GlobalBatch:
    """The streams of all processes, in which the tensors that need a gradient are leaves of a graph.

    Those are the tensors of the `encoded` streams, and others that came with a graph. Ends as `gather` does.
    """

    def __init__(
        self,
        local: Mapping[str, Columns | None],
        encoded: Collection[str],
        comm: Communicator,
        place: Callable[[str], torch.device],
    ) -> None:
        self._comm, self._train = comm, torch.is_grad_enabled()
        streams = gather(local, comm, place)
        self.own = {name: stream.own for name, stream in streams.items()}
        self.rows = next(filter(None, (streams[name].rows for name in encoded)), 0)
        """Those of the first encoded stream that has any."""
        self.value: dict[str, Any] = {}
        self._leaves: dict[tuple[str, pytree.Path], Tensor] = {}
        for name, stream in streams.items():
            leaves = {
                path: tensor.detach().requires_grad_(self._train)
                for path, tensor in pytree.tensors(stream.columns.tree).items()
                if tensor.requires_grad or (name in encoded and pytree.is_continuous(tensor))
            }
            self._leaves |= {(name, path): leaf for path, leaf in leaves.items()}
            # Not the leaves of other streams themselves, which the loss may edit in place.
            given = leaves if name in encoded else {path: leaf.clone() for path, leaf in leaves.items()}
            empty = name in encoded and not stream.rows
            self.value[name] = torch.empty(0, device=place(name)) if empty else pytree.fill(stream.columns.tree, given)

    def gradients(self, split: bool, tidy: Callable[[float], None]) -> dict[str, dict[pytree.Path, Tensor]]:
        """After the loss's backward: the gradient by this process's rows, in each stream that any process's loss used.

        With `split`, each process differentiated its own part of the loss. Otherwise each did the whole loss over the
        number of processes, and needs nothing from the others. Ends with the collectives after an exchange.
        """
        leaves, self._leaves, self.value, comm = self._leaves, {}, {}, self._comm
        used = set().union(*comm.all_gather_or_raise({key for key, leaf in leaves.items() if leaf.grad is not None}))
        found: dict[str, dict[pytree.Path, Tensor]] = {}
        for name, path in [key for key in leaves if key in used]:
            tidy(memory.held(leaf := leaves.pop((name, path))))
            grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            grad, own = grad.to(torch.promote_types(grad.dtype, torch.float32)), self.own[name]
            grad = comm.sum_(grad) if split else grad
            # The gradient by a shared value goes to the first process that has rows.
            grad = grad[own] if grad.ndim else grad * (own.start == 0)
            found.setdefault(name, {})[path] = grad if comm.size == 1 else grad * (1 if split else comm.size)
        return found


def given_streams(
    streams: Mapping[str, Any], place: Callable[[str], torch.device], comm: Communicator, lockstep: bool
) -> dict[str, Columns | None]:
    """The streams without an encoder, collated, and copied to their places."""
    found = {name: shares.collated(share, name) for name, share in streams.items()}
    tensors = {name: pytree.tensors(stream.tree) for name, stream in found.items() if stream}
    for name, leaves in tensors.items() if torch.is_grad_enabled() else ():
        if any(x.requires_grad and (lockstep or (comm.size > 1 and not x.ndim)) for x in leaves.values()):
            raise ValueError(
                f"The stream {name!r} needs a gradient, which cannot be summed over these processes. Make it a "
                "parameter of the model, or compute it in an encoder or in the loss."
            )
    tensors |= pytree.fetched({name: tensors[name] for name in tensors if place(name).type == "cpu"})
    return {name: stream and stream.with_leaves(tensors[name]).to(place(name)) for name, stream in found.items()}


@dataclass
class _Outline:
    """A process's rows of a stream without their tensors."""

    hollow: Columns
    tensors: dict[pytree.Path, tuple[torch.Size, torch.dtype, bool]]
    rows: int


def gather(
    local: Mapping[str, Columns | None], comm: Communicator, place: Callable[[str], torch.device]
) -> dict[str, Gathered]:
    """Each stream that any process has, in rank order, with other dimensions padded by zeros on the right.

    `place` gives each stream's device. A value of None stands for no rows. Ends with an exchange or with the
    collectives that follow one.
    """
    mine = {name: stream or Columns.of(None) for name, stream in local.items()}
    if comm.size == 1:
        return {name: Gathered(stream, slice(0, _rows(stream)), _rows(stream)) for name, stream in mine.items()}
    everyone = comm.all_gather_or_raise({name: _outline(stream) for name, stream in mine.items()})
    nothing = _outline(Columns.of(None))
    outlines = {
        name: [theirs.get(name, nothing) for theirs in everyone]
        for name in dict.fromkeys(name for theirs in everyone for name in theirs)
    }
    stacks: dict[str, dict[pytree.Path, Tensor]] = {}
    for name, ranks in outlines.items():
        filled = _filled(ranks)
        columns.require_same_paths([outline.hollow.per_row for outline in filled])
        columns.require_same_shared([outline.hollow for outline in filled], f"The stream {name!r}")
        stacks[name] = {}
        for path in filled[0].tensors:
            shapes, dtypes, _ = zip(*(outline.tensors[path] for outline in filled), strict=True)
            size, dtype = (comm.size, *pytree.widest(shapes, path)), reduce(torch.promote_types, dtypes)
            stack = stacks[name][path] = torch.zeros(size, dtype=dtype, device=comm.comm_device(place(name)))
            if ranks[comm.rank].rows:
                column = torch.as_tensor(mine[name].per_row[path]).detach()
                stack[comm.rank][pytree.corner(column.shape)] = column
    comm.all_gather_or_raise(None)  # Whoever could not allocate says so here.
    with comm.timer("communication"):
        for stack in (stack for stream in stacks.values() for stack in stream.values()):
            comm.gather_(stack)
    return {name: _join(ranks, stacks.pop(name), comm.rank, place(name)) for name, ranks in outlines.items()}


def _rows(stream: Columns) -> int:
    return max(map(len, stream.per_row.values()), default=0)


def _outline(stream: Columns) -> _Outline:
    arrays = {path: torch.as_tensor(leaf) for path, leaf in stream.per_row.items() if columns.is_numeric(leaf)}
    shared = {path: leaf.detach().cpu() for path, leaf in stream.shared.items() if isinstance(leaf, Tensor)}
    hollow = stream.with_leaves(dict.fromkeys(arrays, torch.zeros(())) | shared)
    return _Outline(hollow, {path: (x.shape, x.dtype, x.requires_grad) for path, x in arrays.items()}, _rows(stream))


def _filled(ranks: list[_Outline]) -> list[_Outline]:
    """The outlines that say what the stream looks like. An empty share often has other shapes and types."""
    given = [outline for outline in ranks if outline.hollow.tree is not None] or ranks
    return [outline for outline in ranks if outline.rows] or (given[:1] if given[0].hollow.per_row else given)


def _join(ranks: list[_Outline], stacks: dict[pytree.Path, Tensor], rank: int, device: torch.device) -> Gathered:
    filled = _filled(ranks)
    joined: dict[pytree.Path, Any] = {
        path: columns.concat_column([outline.hollow.per_row[path] for outline in filled], path)
        for path in filled[0].hollow.per_row.keys() - stacks.keys()
    }
    for path, stack in stacks.items():
        sizes = [outline.tensors[path][0][0] if outline.rows else 0 for outline in ranks]
        even = all(size == stack.shape[1] for size in sizes)
        rows = stack.flatten(0, 1) if even else torch.cat([part[:n] for part, n in zip(stack, sizes, strict=True)])
        joined[path] = rows.to(device).requires_grad_(any(outline.tensors[path][2] for outline in filled))
    start = sum(outline.rows for outline in ranks[:rank])
    whole = filled[0].hollow.to(device).with_leaves(joined)
    return Gathered(whole, slice(start, start + ranks[rank].rows), sum(outline.rows for outline in ranks))
