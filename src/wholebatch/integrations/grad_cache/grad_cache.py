"""`GradCache`: one encoder per input, and a loss over their representations."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal
from weakref import WeakSet

import torch
from torch import Tensor, nn

from wholebatch.batching import pytree, shares
from wholebatch.batching.columns import Columns
from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.wrappers import ddp_group, refuse_deepspeed, without_ddp
from wholebatch.errors import notice
from wholebatch.integrations.grad_cache._gather import warn_of_factor
from wholebatch.objectives import Coupled
from wholebatch.step import Step

__all__ = ["GradCache"]

_ABSENT_HOOKS = ("forward_no_grad", "build_cache", "forward_backward")

# Programs build a new cache for every batch, so it is the model that remembers having been told.
_told: WeakSet[nn.Module] = WeakSet()


class GradCache:
    """Equals `loss_fn(*(model(input) for each model)).backward()`, averaged over processes, in passes that fit.

    Models are reduced once per step whether or not DDP wraps them. `loss_fn` gets this process's representations.

    Args:
        models: One per input. The same model may appear several times.
        chunk_sizes: Rows in a pass, for all models or for each. With None, the planner chooses.
        loss_fn: `loss_fn(*representations, **loss_kwargs)`, which returns a scalar.
        split_input_fn: `split_input_fn(input, chunk_size)`, for inputs that cannot be cut along their first dimension.
        get_rep_fn: Takes the representation out of a model's output.
        fp16: Run under fp16 autocast, and scale the gradient with `scaler`.
        batch_norm: As for `wholebatch.Step`. The original package normalises each chunk alone, which is `"per-pass"`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if ignored := [name for name in _ABSENT_HOOKS if hasattr(cls, name)]:
            raise TypeError(
                f"{cls.__name__} defines {' and '.join(ignored)}, which this GradCache would never call, because its "
                "step runs the passes. Override split_inputs, model_call, get_reps or compute_loss instead."
            )

    def __init__(
        self,
        models: Sequence[Any],
        chunk_sizes: int | Sequence[int] | None,
        loss_fn: Callable[..., Tensor],
        split_input_fn: Callable[[Any, int], Any] | None = None,
        get_rep_fn: Callable[[Any], Any] | None = None,
        fp16: bool = False,
        scaler: torch.amp.GradScaler | None = None,
        *,
        batch_norm: Literal["exact", "per-pass"] = "exact",
    ) -> None:
        self.models = list(models)
        self.chunk_sizes = list(chunk_sizes) if isinstance(chunk_sizes, Sequence) else [chunk_sizes] * len(self.models)
        self.loss_fn, self.split_input_fn, self.get_rep_fn = loss_fn, split_input_fn, get_rep_fn
        self.fp16, self.scaler, self.batch_norm = fp16, scaler, batch_norm
        self._runner: _Runner | None = None
        self._validate()

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.cache_step(*args, **kwargs)

    def cache_step(self, *model_inputs: Any, no_sync_except_last: bool = False, **loss_kwargs: Any) -> Tensor:
        """Add the gradient to every parameter, and return this process's loss, detached.

        `no_sync_except_last` changes nothing: gradients are always reduced once.
        """
        if len(model_inputs) != len(self.models):
            raise ValueError(f"There are {len(self.models)} models but {len(model_inputs)} inputs.")
        self._validate()
        if self._runner is None or list(map(id, self._runner.basis)) != list(map(id, self._basis())):
            self._runner = _Runner(self, model_inputs)
        return self._runner.run(model_inputs, loss_kwargs)

    def split_inputs(self, model_input: Any, chunk_size: int) -> list[Any]:
        """Consecutive chunks of an input."""
        if self.split_input_fn is not None:
            return list(self.split_input_fn(model_input, chunk_size))
        if (columns := Columns.of(model_input)).per_row and not columns.size:
            return []
        try:
            part = shares.Collated(model_input)
        except (TypeError, ValueError) as error:
            raise ValueError("This input has no common first dimension to cut along. Pass split_input_fn.") from error
        return [part.take(range(part.size)[start : start + chunk_size]) for start in range(0, part.size, chunk_size)]

    def model_call(self, model: Any, model_input: Any) -> Any:
        """A list is the positional arguments, a mapping the keyword arguments, and a `(list, dict)` is both."""
        match model_input:
            case Mapping():
                return model(**model_input)
            case tuple([list() | tuple() as args, Mapping() as kwargs]):
                return model(*args, **kwargs)
            case list() | tuple() if not any(isinstance(item, str) for item in model_input):
                return model(*model_input)
        return model(model_input)

    def get_reps(self, model_out: Any) -> Any:
        return model_out if self.get_rep_fn is None else self.get_rep_fn(model_out)

    def compute_loss(self, *reps: Any, **loss_kwargs: Any) -> Tensor:
        return self.loss_fn(*reps, **loss_kwargs)

    def _validate(self) -> None:
        sizes = self.chunk_sizes
        if len(sizes) != len(self.models) or any(size is not None and size < 1 for size in sizes):
            raise ValueError(f"chunk_sizes must be a positive number, or one for each model, not {sizes!r}.")
        if self.split_input_fn is not None and None in sizes:
            raise ValueError("split_input_fn needs chunk_sizes.")
        if self.fp16 and self.scaler is None:
            raise ValueError("fp16 needs a scaler.")

    def _basis(self) -> list[Any]:
        """What a runner is built from. Programs assign to these later, such as the models once they are wrapped."""
        trained = self.loss_fn if isinstance(self.loss_fn, nn.Module) else None
        return [*self.models, trained, self.scaler if self.fp16 else None, None in self.chunk_sizes, self.batch_norm]


class _Chunk(shares.Piece):
    """What a split gave for one pass. It may be an object in which no rows can be seen."""

    def __init__(self, batch: Any) -> None:
        super().__init__(batch)
        self.size = self.size if self.columns.per_row else 1


class _Runner:
    """A cache's models and loss as a `Coupled` step in which each process adds its own loss."""

    def __init__(self, cache: GradCache, inputs: Sequence[Any]) -> None:
        self._cache, self.basis, self._comm = cache, cache._basis(), Communicator(ddp_group(*cache.models))
        self._models = [without_ddp(model) for model in cache.models]
        owners = [getattr(model, "__self__", model) for model in self._models]
        if self._comm.size > 1 and not all(isinstance(owner, nn.Module) for owner in owners):
            raise TypeError("To be reduced over processes, each model must be an nn.Module or a method of one.")
        self._owners = [owner for owner in (*owners, cache.loss_fn) if isinstance(owner, nn.Module)]
        self._module = nn.ModuleDict({str(index): owner for index, owner in enumerate(self._owners)})
        if next(self._module.parameters(), None) is None:  # The step takes its device from a parameter.
            tensors = list(pytree.tensors(inputs).values())
            anchor = torch.empty(0, device=tensors[0].device if tensors else "cpu")
            self._module.register_parameter("anchor", nn.Parameter(anchor, requires_grad=False))
        refuse_deepspeed(self._module)

        encoders = {str(index): partial(self._encode, index) for index in range(len(self._models))}
        objective = Coupled(encoders, self._part, split=True)
        scaler = cache.scaler if cache.fp16 else None
        # With given chunks and torch's own dropout, a seeded program draws what it drew with the original package.
        self._step = Step(
            self._module,
            objective,
            scaler=scaler,
            group=self._comm.group,
            fast=None in cache.chunk_sizes,
            batch_norm=cache.batch_norm,
        )

    def run(self, inputs: Sequence[Any], loss_kwargs: Mapping[str, Any]) -> Tensor:
        self._kwargs = loss_kwargs
        self._loss: Tensor | None = None
        self._widths: dict[tuple[int, pytree.Path], list[int]] = {}
        device = self._comm.model_device = next(self._module.parameters()).device
        with self._comm.propagate_errors():
            batch = {str(index): self._share(index, value) for index, value in enumerate(inputs)}
            self._comm.all_gather_or_raise(None)
        with torch.autocast(device.type, torch.float16) if self._cache.fp16 else nullcontext():
            (self._step.backward if torch.is_grad_enabled() else self._step.evaluate)(batch)
        return torch.zeros((), device=device) if self._loss is None else self._loss

    def _share(self, index: int, value: Any) -> Any:
        size = self._cache.chunk_sizes[index]
        if size is None:
            return value
        chunks = self._cache.split_inputs(value, size)
        if size == 1 and len(chunks) > 1 and self._owners and self._owners[0] not in _told:
            _told.add(self._owners[0])
            notice(
                "A chunk size of 1 is wasteful: every row pays the fixed cost of a pass, and the gradient is the same "
                "at any size. Use the largest that fits, or chunk_sizes=None to have it chosen."
            )
        return shares.Window(map(_Chunk, chunks))

    def _encode(self, index: int, _: nn.Module, chunk: Any) -> Any:
        reps = self._cache.get_reps(self._cache.model_call(self._models[index], chunk))
        for path, leaf in pytree.tensors(reps).items():
            self._widths[index, path] = pytree.widest([leaf.shape, self._widths.get((index, path), leaf.shape)], path)
        return reps

    def _part(self, _: nn.Module, batch: Mapping[str, Any], own: Mapping[str, slice]) -> Tensor:
        def local(index: int, path: pytree.Path, leaf: Any) -> Any:
            """This process's rows, without the padding that joining them with the others' added."""
            if not isinstance(leaf, Tensor) or not leaf.ndim:
                return leaf
            return leaf[(own[str(index)], *pytree.corner(self._widths.get((index, path), leaf.shape)[1:]))]

        reps = [pytree.rebuild(batch[str(index)], partial(local, index)) for index in range(len(self._models))]
        loss = warn_of_factor(self._cache.compute_loss(*reps, **self._kwargs))
        self._loss = loss.detach()
        return loss / self._comm.size
