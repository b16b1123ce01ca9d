"""Fast paths on a few rows of made-up tokens, against the model's own outputs and gradients."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch.batching.tree import Branch, Cut
from wholebatch.check import tolerance
from wholebatch.fast import passes
from wholebatch.fast.carry import Carry, State
from wholebatch.fast.passes import On, Pass
from wholebatch.fast.patch import Unsupported, as_unsupported, rewritten
from wholebatch.fast.precision import dtypes_of, random_like
from wholebatch.objectives import ModelContext

Forward = Callable[[Any, dict[str, Tensor]], Tensor]
"""`forward(model, inputs)`: an output of shape (rows, tokens, features)."""

# (first column, length): a long row, a short one, one that attends in the first one's group, and a left-padded one.
_SPANS, _WIDTH = ((0, 12), (0, 5), (0, 10), (5, 7)), 14
_COMMON = 4  # Rows 0 and 2 begin with this many equal tokens.
_OFFSETS = 61  # Rows of the table that stands in for the embeddings' gradient.
_BACKWARD = 5  # Rounding moves a gradient up to this many times as far as an output.
BEYOND_ROUNDING = 3
"""Only an error of this many tolerances is sure enough for a refusal."""


def transformer(model: nn.Module) -> Any:
    """The outermost transformers model in a module tree."""
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            return module
    raise Unsupported("it is not a transformers model")


def made_up_rows(core: Any) -> Pass:
    """For a transformers model. Every fourth position is not read."""
    config = core.config.get_text_config()
    starts, lengths = torch.tensor(_SPANS).T[..., None]
    columns = torch.arange(_WIDTH)
    mask = (starts <= columns) & (columns < starts + lengths)
    # Special tokens sit at either end of a vocabulary.
    low, high = config.vocab_size // 4, config.vocab_size // 2 + 1
    ids = torch.randint(low, high, mask.shape, generator=torch.Generator().manual_seed(0))
    ids[:, 0] = low + torch.tensor([0, 1, 0, 0])
    ids[2, :_COMMON], ids[2, _COMMON] = ids[0, :_COMMON], ids[0, _COMMON] + 1
    ids[3, _SPANS[3][0]] = low + 2
    pad = getattr(config, "pad_token_id", None) or 0
    inputs = {"input_ids": ids.where(mask, pad if 0 <= pad < config.vocab_size else 0)}
    return Pass.of(inputs | {"attention_mask": mask.long()}, mask, mask & (columns % 4 != 2))


class _Prepared(NamedTuple):
    passes: list[Pass]
    reads: list[list[int]]
    """The earlier passes that each one reads."""
    order: Tensor | None = None
    """Of the outputs of a tree."""


def _prepared(on: On, rows: Pass) -> _Prepared:
    """Under `share`, two passes that meet inside a branch. A further branch in the second leaves it in the first."""
    share: Any = on.get("share")
    if share is None:
        return _Prepared([passes.prepare(on, rows)], [[]])
    tree = share.tree([rows])
    branches = tree.prefixes.branches
    at = next(at for at, branch in enumerate(branches) if branch.start >= _COMMON) - 1
    (start, stop), fork = branches[at], branches[at + 1].start
    first = Cut([*branches[:at], Branch(start, fork + 1)], forks={fork, fork + 1})
    second = Cut([Branch(fork + 1, stop), *branches[at + 1 :]], [(0, fork + 1)])
    found, places = tree.passes([first, second], torch.arange(len(rows.reads)))
    return _Prepared([passes.prepare(on, micro) for micro, _, _ in found], [[], [0]], places)


class Trial:
    """Holds the rows and the model's own results for them.

    The gradient is that of the input embeddings. It crosses every layer, and needs no memory for any parameter's.
    A sharded model gives none, since its backward pass belongs to its engine.
    """

    def __init__(self, context: ModelContext, forward: Forward, part: nn.Module | None = None) -> None:
        """`part` is the module that `forward` runs, if that is not the whole model."""
        self.context, self.forward, self.model = context, forward, context.model if part is None else part
        self.core, self.tolerance = transformer(self.model), 0.0
        self.rows = made_up_rows(self.core)
        self._sizes = (self.rows.reads // self.rows.width).bincount().tolist()
        self.expected, self._gradient = self._differentiated({}, not context.lockstep)
        if math.isinf(self.error(self.expected, self.expected)):
            raise Unsupported("its own outputs for padded rows are not finite")
        self.by_mode = {False: self.expected}
        """The model's own outputs in evaluation mode, and in training mode if it runs in that."""
        with suppress(Unsupported), as_unsupported():
            self.by_mode[True] = self.run({}, training=True)

    def run(self, on: On, rows: Pass | None = None, training: bool = False) -> Tensor:
        """The outputs that are read, without gradients."""
        return self.context.run(partial(self._outputs, on), _prepared(on, rows or self.rows), training=training)

    def carried(self, on: On) -> list[tuple[int, int]]:
        """The features of a token, and their bytes each, in every layer's keys and in its values."""
        states: list[State] = []
        self.context.run(partial(self._outputs, on, states=states), _prepared(on, self.rows))
        found = {key: x for state in states for key, x in state.items() if isinstance(key[1], str)}
        return [(x[0].numel(), x.element_size()) for x in found.values()]

    @staticmethod
    def error(got: Tensor, expected: Tensor) -> float:
        """The relative distance, or infinity for NaN."""
        got, expected = got.cpu().double(), expected.cpu().double()
        return float(((got - expected).norm() / expected.norm().clamp(min=1e-300)).nan_to_num(math.inf))

    def errors(self, output: Tensor, training: bool = False) -> list[float]:
        """Each row's distance from the model's own output."""
        return [*map(self.error, output.split(self._sizes), self.by_mode[training].split(self._sizes))]

    def require_outputs(self, output: Tensor, training: bool = False) -> None:
        if (error := max(self.errors(output, training))) > self.tolerance:
            raise Unsupported(f"its outputs would change by {error:.1e} of their size")

    def require(self, on: On) -> None:
        """These paths together must give the model's own outputs and gradient, up to rounding."""
        output, gradient = self._differentiated(on, self._gradient is not None)
        self.require_outputs(output)
        if True in self.by_mode:
            self.require_outputs(self.run(on, training=True), training=True)
        if self._gradient is not None:
            error = math.inf if gradient is None else self.error(gradient, self._gradient)
            if error > _BACKWARD * self.tolerance:
                raise Unsupported(f"its gradient would change by {error:.1e} of its size")

    def _outputs(self, on: On, model: nn.Module, prepared: _Prepared, states: list[State] | None = None) -> Tensor:
        """A hook on the embeddings may start a graph, which the passes of a tree then share."""
        outputs, states = [], [] if states is None else states
        for micro, reads in zip(prepared.passes, prepared.reads, strict=True):
            carry = Carry([states[index] for index in reads])
            with torch.no_grad(), rewritten(model, passes.apply(on, micro.carrying(carry) if "share" in on else micro)):
                outputs.append(passes.select(self.forward(model, micro.inputs), micro.width, micro.reads))
            states.append(carry.close())
        with torch.enable_grad():
            return outputs[0] if prepared.order is None else torch.cat(outputs)[prepared.order.to(outputs[0].device)]

    def _differentiated(self, on: On, wanted: bool) -> tuple[Tensor, Tensor | None]:
        offsets: list[Tensor] = []

        def tap(module: nn.Module, args: Any, kwargs: Any, embeddings: Tensor) -> Tensor:
            # From inside the call, where a wrapper may have switched to mixed precision.
            self.tolerance = tolerance(dtypes_of(self.model)).output
            if not wanted:
                return embeddings
            torch.set_grad_enabled(True)  # The graph starts here.
            if not offsets:
                offsets.append(
                    embeddings.new_zeros(_OFFSETS, embeddings.shape[-1], dtype=torch.float32).requires_grad_()
                )
            rows = next(iter((*args, *kwargs.values()))).cpu() % _OFFSETS
            return embeddings.detach() + offsets[0][rows.to(embeddings.device)].to(embeddings.dtype)

        def call(model: nn.Module, prepared: _Prepared) -> tuple[Tensor, Tensor | None]:
            hook = self.core.get_input_embeddings().register_forward_hook(torch.compiler.disable(tap), with_kwargs=True)
            with hook:
                output = self._outputs(on, model, prepared)
                # Small enough for fp16. Under re-entrant checkpointing, or without a graph, there is no gradient.
                upstream = random_like(output, torch.Generator().manual_seed(0)) / math.sqrt(output.shape[1])
                with suppress(RuntimeError), torch.autocast(output.device.type, enabled=False):
                    gradient = torch.autograd.grad(output, offsets[0], upstream)[0] if offsets else None
                    return output.detach(), gradient if gradient is not None and gradient.isfinite().all() else None
                return output.detach(), None

        return self.context.run(call, _prepared(on, self.rows))
