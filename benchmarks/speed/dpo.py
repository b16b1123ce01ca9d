"""DPO with LoRA. Every step has the same pairs, and each contender runs the reference on them again, as in an epoch."""

import random
import tempfile

import torch

from benchmarks.speed import sft
from benchmarks.speed.work import updater

RATE, BETA, SIDES = 1e-5, 0.1, ("chosen", "rejected")


def load(work):
    """The model with its adapter, the tokenizer, and the pairs as texts, by length so that few need padding."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32, use_cache=False)
    pairs = []
    for row in random.Random(0).sample(work.read(), work.rows):
        turns = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        pairs.append({"prompt": prompt} | {side: row[side].strip() + tokenizer.eos_token for side in SIDES})
    pairs.sort(key=lambda pair: max(len(tokenizer.encode(pair["prompt"] + pair[side])) for side in SIDES))
    return sft.adapt(model), tokenizer, pairs


def wholebatch(work, **options):
    import wholebatch as wb
    from wholebatch.batching.heap import keep_freed_memory
    from wholebatch.data.chat.batches import collate

    keep_freed_memory()  # As `wholebatch dpo` does.
    (model, tokenizer, pairs), rows = load(work), []
    for pair in pairs:
        prompt = len(tokenizer.encode(pair["prompt"]))
        for ids in (tokenizer.encode(pair["prompt"] + pair[side]) for side in SIDES):
            rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    step = wb.Step(model.to(wb.init()), wb.losses.dpo(beta=BETA), **options)
    update = updater(model, RATE)
    while True:
        batch = collate(rows)
        with model.disable_adapter():
            batch["reference"] = step.map(wb.losses.logprobs, batch).sum(1)
        yield {"rows": len(pairs), "loss": step.backward(batch).loss, "norm": update()}


def trl(work, micro_pairs):
    import datasets
    import trl

    model, tokenizer, pairs = load(work)
    changes = {"learning_rate": RATE, "train_sampling_strategy": "sequential", "beta": BETA, "max_length": None}
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.DPOConfig(folder, **sft.arguments(work, micro_pairs) | changes)
        data = datasets.Dataset.from_list(pairs)
        trainer = trl.DPOTrainer(model, args=arguments, train_dataset=data, processing_class=tokenizer)
        sft.train(trainer, {"rows": len(pairs)})
