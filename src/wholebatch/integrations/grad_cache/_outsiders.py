"""Leaves that a loss reaches but the step does not own: a free temperature, or the encoder in a closure."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.graph import leaves_of, nodes_behind
from wholebatch.distributed.replicas import GradReducer


class Outsiders:
    """Each process differentiates its loss over the number of processes. This makes that right for other leaves too:
    parameters are summed over the processes, and any other tensor gets the gradient of its own process's loss."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._hooks = comm, ExitStack()
        self._gradients: GradReducer | None = None

    @contextmanager
    def step(self) -> Iterator[None]:
        try:
            yield
            if self._gradients is not None:
                self._gradients.reduce()
                self._gradients.commit()
                self._gradients = None
        finally:
            self._forget()

    def adopt(self, loss: Tensor, known: Collection[Tensor]) -> None:
        """Call before the backward pass of `loss`, on every process."""
        self._forget()  # The step may have begun again.
        if self._comm.size == 1:
            return
        skipped = set(known)
        leaves = [leaf for leaf in leaves_of(nodes_behind([loss])) if leaf not in skipped]
        parameters = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
        shapes = self._comm.all_gather_or_raise([parameter.shape for parameter in parameters])
        if any(theirs != shapes[0] for theirs in shapes):
            raise ValueError("loss_fn uses other parameters on some processes. Make it an nn.Module that holds them.")
        self._gradients = GradReducer(parameters, self._comm, Counter()) if parameters else None
        for leaf in leaves:
            if not isinstance(leaf, nn.Parameter):
                self._hooks.enter_context(leaf.register_hook(lambda grad: grad * self._comm.size))

    def _forget(self) -> None:
        self._hooks.close()
        if self._gradients is not None:
            self._gradients.restore()
        self._gradients = None
