"""A causal language model's own loss: the reference for `Step.check`, and the proof that `causal_lm()` computes it."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch.batching.columns import Columns, concat
from wholebatch.fast.patch import Unsupported, as_unsupported
from wholebatch.fast.trial import made_up_rows, transformer
from wholebatch.losses.balance import COEFFICIENTS, settings
from wholebatch.losses.tokens import IGNORE, STANDARD, first_labels, read
from wholebatch.objectives import ModelContext

_COLUMNS = 16


def own_loss(model: nn.Module, batches: Sequence[Any]) -> Tensor | float:
    """`model(**batch).loss` on all the batches as one, or the logits' cross-entropy where labels cannot say it."""
    accepted, options = signature(model)
    parts = []
    for batch in batches:
        tokens = read(batch, accepted)
        inputs = {"attention_mask": tokens.mask.long()} | tokens.inputs if len(batches) > 1 else tokens.inputs
        labels = F.pad(tokens.targets, (1, 0), value=IGNORE)
        if first_labels(batch) is not None:
            labels = batch["labels"]
        parts.append(Columns.of(inputs | {"labels": labels - IGNORE}))  # Joining pads with zeros.
    inputs = concat(parts).tree
    width = inputs["input_ids"].shape[1]
    labels = F.pad(inputs.pop("labels") + IGNORE, (0, 1), value=IGNORE)[:, : width + 1]
    if (labels[:, 1:] == IGNORE).all():
        return 0.0
    if (routed := batches[0].get("output_router_logits")) is not None:
        options |= {"output_router_logits": routed}
    if "labels" in (accepted or ()) and (labels[:, -1] == IGNORE).all():
        inputs["labels"] = labels[:, :-1].contiguous()
    output = model(**inputs, **options)
    if "labels" in inputs and isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"]
    logits = (output if isinstance(output, Tensor) else output["logits"])[:, -width:]
    return F.cross_entropy(logits.flatten(0, 1).double(), labels[:, 1:].flatten().to(logits.device))


def signature(model: nn.Module) -> tuple[frozenset[str] | None, dict[str, Any]]:
    """The batch keys that `model` reads, or None for any, and the options of a training call."""
    own = inspect.signature(model.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
    inner = [module for module in model.modules() if hasattr(module, "get_output_embeddings")]
    if not inner or not takes_any:
        return None if takes_any else frozenset(own), {"use_cache": False} if "use_cache" in own else {}
    names = {name for module in inner for name in _parameters(module)}
    names |= {*own, *getattr(model, "special_peft_forward_args", ())}
    return frozenset(names), {"use_cache": False, "return_dict": True}


def _parameters(module: nn.Module) -> Iterator[str]:
    """Those of its `forward`, and of each inherited one to which that may pass on its `**kwargs`."""
    inherited = (vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind))
    for forward in (module.forward, *inherited):
        yield from (parameters := inspect.signature(forward).parameters)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return


def require_decoder(model: nn.Module) -> Any:
    """The transformers model in it, if there is one."""
    core: Any = None
    with suppress(Unsupported):
        core = transformer(model)
    if core is not None and core.config.is_encoder_decoder:
        raise ValueError(
            f"This loss is for models that predict each row's next token, and {type(core).__name__} is an "
            "encoder-decoder. Write a wholebatch.Mean that sums its loss over the labels."
        )
    return core


def require_plain_loss(context: ModelContext, sample: Any, options: Mapping[str, Any], balanced: bool) -> None:
    """Refuse a model whose own loss is anything but the cross-entropy of its logits, plus a known balance term."""
    core = require_decoder(context.model)
    accepted = signature(context.model)[0]
    if sample is None or "labels" not in (accepted or ()):
        return
    given = read(sample, accepted)
    aligned = (given.targets[:, :-1] == given.inputs["input_ids"][:, 1:])[given.targets[:, :-1] != IGNORE].all()
    # A decoder such as BART's leaves the shifting to its caller. Labels that repeat the inputs were not shifted.
    shifts = [1, 0] if aligned and getattr(core, "can_generate", bool)() else [1]
    weights = list(settings(core, *COEFFICIENTS)) if balanced else [0]

    def added(model: nn.Module, inputs: dict[str, Tensor]) -> float:
        labels = F.pad(read(inputs, accepted).targets[:, :-1], (1, 0), value=IGNORE)
        output = model(**inputs, labels=labels, **options)
        own, logits = float(output["loss"]), output["logits"][:, -labels.shape[1] :]
        balance, labels = float(output["aux_loss"]) if balanced else 0, labels.to(logits.device)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        known = [
            (weight or 0) * balance
            + float(F.cross_entropy(x[:, : x.shape[1] - n].flatten(0, 1), labels[:, n:].flatten()))
            for x in (wide, logits)
            for n in shifts
            for weight in weights
        ]
        slack = max(5e-6, 2 * torch.finfo(output["loss"].dtype).eps)
        return 0 if any(math.isclose(own, value, rel_tol=slack) for value in known) else own - known[0]

    with context.perturbed():
        for training in (False, True):
            difference = 0
            with suppress(Unsupported), as_unsupported():  # Without logits or a loss there is nothing to compare.
                short = {key: x[:, :_COLUMNS] for key, x in given.inputs.items() if key in STANDARD}
                inputs = short if core is None else made_up_rows(core).inputs
                difference = context.run(added, inputs, training=training)
            if abs(difference) > 0:
                raise ValueError(
                    f"The model's own loss differs by {difference:.2g} from the cross-entropy of its next tokens, "
                    "which is what causal_lm() computes. Turn off what the model adds, such as a z_loss_coefficient "
                    "or a loss_function of its own, or write that loss as a wholebatch.Mean."
                )
