"""The trainers and options whose step would not be the whole batch's."""

import inspect
from collections.abc import Mapping
from typing import Any

from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.wrappers import uncompiled
from wholebatch.integrations.accelerate import require_data_parallel

SFT = "trl.trainer.sft_trainer"
ADVICE = (
    "Pass objective=wholebatch.Mean(total, count) for a sum over rows divided by a count, or "
    "objective=wholebatch.Coupled(encoders, loss) for a loss in which rows see each other."
)

_REPLACED = ("training_step", "get_batch_samples", "get_resumed_dataloader")
_OFFLOADING = {"maybe_activation_offload_context", "super", "training_step"}  # The mixin enters that context too.
_PAIRWISE = {
    *("apo_down", "apo_zero", "bco_pair", "discopop", "exo_pair", "hinge", "ipo", "nca_pair", "robust", "sigmoid"),
    *("sigmoid_norm", "sppo_hard", "udpo"),
}
# TRL's losses that are a mean over rows, unless the options say otherwise, and what to change then. No trial could
# tell: a baseline or an order that is taken over the batch may not show until the model has left its reference.
_ROW_MEANS = {
    "trl.trainer.reward_trainer": lambda trainer: "",
    "trl.trainer.dpo_trainer": lambda trainer: (
        "" if set(trainer.loss_types) <= _PAIRWISE else f"Choose loss_type out of {', '.join(sorted(_PAIRWISE))}."
    ),
    "trl.trainer.kto_trainer": lambda trainer: 'Set loss_type="apo_zero_unpaired".' if trainer.calculate_KL else "",
}


def is_stock(code: Any) -> bool:
    """Whether a function or an object's class comes with transformers or with TRL's supervised trainer."""
    module = getattr(code, "__module__", None) or ""
    return module.startswith("transformers.") or module == SFT


def require_exact_class(kind: type, mixin: type, known: type, has_objective: bool) -> None:
    """Before the trainer is built, which may load models and start servers. `known` is a base that it answers for."""
    for base in kind.__mro__[kind.__mro__.index(mixin) + 1 :]:
        for name in _REPLACED:
            if (
                name in vars(base)
                and base not in (*mixin.__mro__, *known.__mro__)
                and not _only_offloads(vars(base)[name])
            ):
                fix = "Move what it does into compute_loss, the collator or a callback."
                raise ValueError(
                    f"WholeBatchMixin replaces {base.__name__}.{name}, which would not run. "
                    + (_drop_in(base) or f"Use {base.__name__} without the mixin." if is_trl(base) else fix)
                )
    if (owner := preference_loss(kind)) and not has_objective:
        changed = any({"compute_loss", "_compute_loss"} & vars(base).keys() for base in _outside_trl(kind, owner))
        if changed or not (owner is known or owner.__module__ in _ROW_MEANS):
            raise ValueError(f"The loss of {kind.__name__}, from {owner.__name__}, may depend on the cut. {ADVICE}")


def preference_loss(kind: type) -> type | None:
    """The class of TRL that gives a trainer its loss, unless that is the supervised one."""
    owner = next((base for base in kind.__mro__ if is_trl(base) and "compute_loss" in vars(base)), None)
    return owner if owner and owner.__module__ != SFT else None


def require_row_mean(trainer: Any, owner: type) -> None:
    fix = _ROW_MEANS[owner.__module__](trainer)
    if fix := fix or ("Set router_aux_loss_coef=0." if getattr(trainer, "aux_loss_enabled", False) else ""):
        other = "" if trainer._stands_for is owner else f" Or: {_drop_in(owner)}"
        raise ValueError(
            f"With these options, the loss of {owner.__name__} depends on how the batch is cut. {fix}{other}"
        )


def require_exact_options(trainer: Any) -> None:
    require_data_parallel(trainer.accelerator)
    if "lomo" in (optimizer := trainer.args.optim.lower()) or optimizer.endswith("layerwise"):
        raise ValueError(f"optim={optimizer!r} updates the weights in every backward pass. Choose another optimizer.")
    if trainer.neftune_noise_alpha and getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False):
        raise ValueError(
            "NEFTune goes by a batch's width, and an encoder-decoder has two. Leave out neftune_noise_alpha."
        )
    if trainer._objective and (trainer.args.label_smoothing_factor or callable(trainer.compute_loss_func)):
        raise ValueError(
            "An objective is the whole loss, so label_smoothing_factor and compute_loss_func would be ignored. Leave "
            "them out and put what they do into the objective, or leave out objective=."
        )


def require_predictable(trainer: Any, batches: list[Any]) -> None:
    """Trainer predicts with `model(**batch)`, which the batches of an objective need not suit."""
    if trainer._objective is not None and is_stock(trainer.prediction_step):
        Communicator().run_on_all(lambda: [_require_callable(trainer.model, batch) for batch in batches[:1]])


def _require_callable(model: Any, batch: Any) -> Any:
    signature = inspect.signature(uncompiled(model).forward)
    named = [name for name, given in signature.parameters.items() if given.kind is not given.VAR_KEYWORD]
    try:
        signature.bind(**batch)
        suits = not named or not set(batch).isdisjoint(named)
    except TypeError:
        suits = False
    if not suits:
        found = f"have the keys {list(batch)}" if isinstance(batch, Mapping) else "are not mappings"
        raise ValueError(
            f"compute_metrics and predict call model(**batch), but these batches {found}. Override prediction_step, "
            "or leave out compute_metrics: the objective's terms are evaluated without it."
        )


def is_trl(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").startswith("trl.")


def _drop_in(kind: type) -> str:
    exists = kind.__module__.startswith("trl.trainer.") and kind.__name__ in ("DPOTrainer", "GRPOTrainer", "KTOTrainer")
    return f"Use wholebatch.integrations.trl.{kind.__name__}, without the mixin." if exists else ""


def _outside_trl(kind: type, owner: type) -> list[type]:
    return [base for base in kind.__mro__[: kind.__mro__.index(owner)] if not is_trl(base)]


def _only_offloads(method: Any) -> bool:
    return hasattr(method, "__code__") and set(method.__code__.co_names) == _OFFLOADING
