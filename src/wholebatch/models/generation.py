"""What a language model answers, freely or to a multiple-choice question, and the settings by which it does."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from wholebatch.data.chat.batches import padded
from wholebatch.errors import notice
from wholebatch.fast.attention import configs
from wholebatch.fast.cpu import products
from wholebatch.fast.trial import transformer
from wholebatch.swaps import swapped


def greedy(
    model: Any, prompts: Sequence[list[int]], *, tokenizer: Any, most: int, device: torch.device, fast: bool
) -> list[str]:
    """An answer of at most `most` tokens to each prompt. One that has not ended by then ends in an ellipsis."""
    inputs = {name: x.to(device) for name, x in padded(prompts, "left").items()}
    width = inputs["input_ids"].shape[1]
    if (positions := getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0) > 0:
        most = max(1, min(most, positions - width))
    stops = torch.tensor(model.generation_config.eos_token_id or tokenizer.eos_token_id or 0).view(-1).tolist()
    # A mixture of experts that is set up for its balance loss fails on a cache.
    routed = [config for config in configs(model) if getattr(config, "output_router_logits", False)]
    faster = products.decoding_swaps(device) if fast else []
    # Whatever a call leaves open is taken from the model's own settings, such as a repetition penalty.
    core = transformer(model)
    plain = core, "generation_config", type(core.generation_config)(eos_token_id=stops, pad_token_id=stops[0])
    with swapped([plain, *faster, *((config, "output_router_logits", False) for config in routed)]):
        output = core.generate(**inputs, max_new_tokens=most, do_sample=False, num_beams=1, use_cache=True)
    answers = []
    for row in output[:, width:].tolist():
        end = next((index + 1 for index, token in enumerate(row) if token in stops), None)
        answers.append(tokenizer.decode(row[:end]) + ("" if end else " …"))
    return answers


def prepare_settings(settings: Any, stops: Collection[int]) -> None:
    """Add `stops` to a `GenerationConfig`, and drop what transformers loads but would refuse to save after training."""
    try:
        settings.validate(strict=True)
    except ValueError as error:
        idle = re.findall(r"^- `(\w+)`:", str(error), re.MULTILINE)
        notice(f"The model is saved without {', '.join(idle)}, which its other generation settings contradict.")
        for name in idle:
            setattr(settings, name, None)
    known = settings.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else known
    if new := sorted(set(stops) - set(known)):
        settings.eos_token_id = [*known, *new]
        settings._from_model_config = False  # Or loading may make them anew from config.json.


def answers_rightly(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """1 for each question whose `answer` is the likeliest of its `letters` to come next, and 0 for the others."""
    ids, mask = batch["input_ids"], batch["attention_mask"]

    def last(states: Tensor) -> Tensor:
        return states if states.shape[1] == 1 else states[torch.arange(len(ids)), mask.sum(1) - 1, None]

    # The logits of all positions could take more memory than the model.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: (last(args[0]), *args[1:])):
        logits = last(model(input_ids=ids, attention_mask=mask, use_cache=False).logits)[:, 0]
    return (logits.gather(1, batch["letters"]).argmax(1) == batch["answer"]).long()
