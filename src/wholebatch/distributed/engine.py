"""What a step needs from whatever holds the model, and that interface for a plain or DDP-wrapped one."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from wholebatch import module_tree
from wholebatch.distributed.communicator import Communicator, Retry
from wholebatch.distributed.hooks import deferred_hooks
from wholebatch.distributed.outside import OutsideGuard, leaves_outside, replicas_among
from wholebatch.distributed.replicas import GradReducer, broadcast
from wholebatch.swaps import Swap, swapped

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Engine:
    """Runs callbacks on a model, and sums the gradients of all passes and processes.

    DDP's own reducer is bypassed. It must be told during a forward pass that the pass is the last, needs a pass on
    every process, and fails on parameters that are reached twice or not at all.
    """

    lockstep = False
    """Whether passes communicate, so that every process must run equally many."""
    _trying = False
    _surplus = 1
    """What `backward` multiplies a loss by besides the loss scale, because the engine's reduction divides by it."""

    def __init__(self, module: nn.Module, comm: Communicator, scaler: torch.amp.GradScaler | None) -> None:
        self.module, self.comm, self._scaler = module, comm, scaler
        comm.model_device = self.devices[0]
        self.swaps: list[Swap] = []
        """What is changed for the length of each callback."""
        self._unwrapped = [
            (parent._modules, name, child.module)
            for parent in module.modules()
            for name, child in parent.named_children()
            if isinstance(child, DistributedDataParallel)
        ]
        self._expected: Counter[int] = Counter()
        self._gradients: GradReducer | None = None
        self._scale: Tensor | float = 1.0
        self._guard, self._overlap = OutsideGuard(), True
        self._begun_again = self._differentiated = False
        for layer in module.modules():
            # On some CPUs, a 4-bit layer that runs without gradients repacks its weights, spoiling later gradients.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]

    @property
    def devices(self) -> list[torch.device]:
        """Where the model computes. Micro-batches go to the first."""
        found = dict.fromkeys(p.device for p in module_tree.parameters(self.module) if not p.is_meta)
        return list(found) or [torch.device("cpu")]

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The types that the model computes in."""
        found = {parameter.dtype for parameter in self.module.parameters()}
        found |= {getattr(layer, "compute_dtype", None) or torch.float64 for layer in self.module.modules()}
        kinds = {device.type for device in self.devices}
        found |= {torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
        if "cuda" in kinds and torch.float32 in found and _uses_tf32(self.module):
            found.add(torch.float16)  # TF32 has its mantissa.
        return found

    @property
    def gain(self) -> Tensor | float:
        """What `backward` multiplies a loss by."""
        return self._scale * self._surplus

    def replicated(self, tensor: Tensor) -> bool:
        """Whether a parameter or buffer is the step's own to broadcast and reduce."""
        return True

    def synchronise(self) -> None:
        tensors = {**dict(self.module.named_parameters()), **dict(self.module.named_buffers())}
        broadcast({name: tensor for name, tensor in tensors.items() if self.replicated(tensor)}, self.comm)

    def call(self, callback: Callable[[Any, Any], Any], batch: Any) -> Any:
        """`callback(module, batch)`."""
        with swapped([*self._unwrapped, *self.swaps]):
            return callback(self.module, batch)

    def deferring_hooks(self, fire: bool) -> AbstractContextManager[None]:
        """Surrounds a step, so that the caller's hooks on parameters see its whole gradient, or nothing."""
        return deferred_hooks(module_tree.parameters(self.module), fire=fire)

    @contextmanager
    def step(self, shrink: Callable[[], bool], train: bool) -> Iterator[None]:
        """Surrounds a step. The gradient is added to `.grad` only if the step succeeds on every process."""
        self.comm.model_device = self.devices[0]  # The model may have moved.
        if train and self._scaler is not None:
            # On a process without rows too: the scaler sets itself up at its first use.
            self._scale = self._scaler.scale(torch.ones((), device=self.devices[0]))
        own = (
            [p for p in module_tree.parameters(self.module) if p.requires_grad and self.replicated(p)] if train else []
        )
        gradients = self._gradients = GradReducer(own, self.comm, self._expected)
        try:
            with ExitStack() as self._adopted, self._together(shrink), torch.set_grad_enabled(train):
                yield
        except BaseException as error:
            self._begun_again = isinstance(error, Retry) and self._differentiated
            gradients.restore()
            raise
        else:
            self._begun_again = False
            self._commit(gradients)
        finally:
            self._gradients, self._differentiated = None, False

    def refuse_outside(self, loss: Tensor, inputs: Iterable[Tensor]) -> None:
        """Before a pass's backward: raise if it would train something that is neither in the model nor an input."""
        if self.comm.size > 1 or self._begun_again:  # Or it would keep the gradient of an attempt that was given up.
            self._guard.inspect(leaves_outside(loss, inputs, self._parameter_ids()))

    def backward_with_outside(self, loss: Tensor | None, inputs: Iterable[Tensor], split: bool) -> None:
        """`backward` of a loss that all processes compute, so that leaves outside the model can be summed as well."""
        if not torch.is_grad_enabled():
            return
        leaves = [] if loss is None else leaves_outside(loss, inputs, self._parameter_ids())
        leaves = replicas_among(leaves, self.comm, split) if self.comm.size > 1 else leaves
        if not leaves:
            return self.backward(loss)
        self._adopted.enter_context(deferred_hooks(leaves, fire=not self._trying))
        adopted = GradReducer(leaves, self.comm, Counter())
        commit = partial(adopted.commit, self._surplus)
        self._adopted.push(lambda failed, *_: adopted.restore() if failed or self._trying else commit())
        self.backward(loss)
        self.comm.all_gather_or_raise(None)
        adopted.reduce()

    @contextmanager
    def reducing(self, overlap: bool = True) -> Iterator[None]:
        """Surrounds the last passes of a step, and then sums over the processes.

        With `overlap` the sums begin during the last backward pass, so the block must make no exchange.
        """
        assert self._gradients is not None
        self._overlap = overlap
        if not overlap:
            yield
            self.comm.all_gather_or_raise(None)
        try:
            if overlap:
                yield
            self._gradients.finish_buckets()
        except Exception as error:
            if not self.lockstep:
                if isinstance(error, RuntimeError | MemoryError) and self.comm.size > 1:
                    traceback.clear_frames(error.__traceback__)  # They hold the graph, and memory may be short.
                self._gradients.abandon()
            raise
        self._gradients.reduce()

    def backward(self, loss: Tensor | None, last: bool = False) -> None:
        """Add the gradient of this process's part of the loss. `last` says that no other backward pass follows."""
        if loss is None or not loss.requires_grad:
            return
        assert self._gradients is not None
        overlap, self._differentiated = last and self._overlap, True
        with self.comm.timer("backward"), self._gradients.backward(overlap), without_autocast(loss.device):
            self._backward(loss)

    @contextmanager
    def trial(self) -> Iterator[dict[str, Tensor]]:
        """Fills the dict with the unscaled gradient of the step that runs inside, and leaves `.grad` as it was."""
        found: dict[str, Tensor] = {}
        earlier = {parameter: parameter.grad for parameter in self.module.parameters()}
        scaler, self._scaler, self._scale = self._scaler, None, 1.0
        for parameter in earlier:
            parameter.grad = None
        try:
            with swapped([(self, "_trying", True)]):
                yield found
            found.update({name: p.grad for name, p in self.module.named_parameters() if p.grad is not None})
        finally:
            self._scaler = scaler
            for parameter, grad in earlier.items():
                parameter.grad = grad

    def _parameter_ids(self) -> set[int]:
        return set(map(id, module_tree.parameters(self.module)))

    def _together(self, shrink: Callable[[], bool]) -> AbstractContextManager[None]:
        """Makes an error on one process an error on all."""
        return self.comm.propagate_errors(shrink)

    def _backward(self, loss: Tensor) -> None:
        gain = self.gain
        (loss * (gain.to(loss.device) if isinstance(gain, Tensor) else gain)).backward()

    def _commit(self, gradients: GradReducer) -> None:
        gradients.commit(self._surplus)


def _uses_tf32(module: nn.Module) -> bool:
    """On a GPU. `get_float32_matmul_precision` would raise once a script has set `fp32_precision`."""
    convolves = any(isinstance(layer, _CONVOLUTIONS) for layer in module.modules())
    cudnn: Any = torch.backends.cudnn
    backends = [torch.backends.cuda.matmul, *([cudnn.conv] if convolves else [])]
    return any(backend.fp32_precision == "tf32" for backend in backends)


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)
