"""LoRA fine-tuning. Every step has the same rows, so each contender sees one global batch whatever its sampler does."""

import random
import tempfile

import torch

from benchmarks.speed import workers
from benchmarks.speed.work import attention_flops, linear_flops, updater

RATE = 2e-4


def load(work):
    import peft
    import transformers

    tokenizer, table = transformers.AutoTokenizer.from_pretrained(work.model), work.read()
    examples = tokenizer("\n".join(row["question"] for row in table[: work.system // 4 + 1]), add_special_tokens=False)
    system = [{"role": "system", "content": tokenizer.decode(examples["input_ids"][: work.system])}] * bool(work.system)
    rows = []
    for row in random.Random(0).sample(table, work.rows):
        turns = [*system, {"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        prompt = len(tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True)["input_ids"])
        text = tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})

    dtype = torch.bfloat16 if work.precision == "bf16" else torch.float32  # The base is frozen.
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype, use_cache=False)
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(model, adapter).train()

    lengths, targets = [len(row["labels"]) for row in rows], sum(x != -100 for row in rows for x in row["labels"])
    flops = linear_flops(model.model) * sum(lengths) + linear_flops(model.lm_head) * targets
    return adapted, tokenizer, rows, {"rows": len(rows), "flops": flops + attention_flops(model.config, lengths, True)}


def wholebatch(work, fast=True, compiled=False, **options):
    import transformers

    import wholebatch as wb

    model, tokenizer, rows, facts = load(work)
    step = wb.Step(model.to(device := wb.init()), wb.losses.causal_lm(fast=fast), **options)
    update = updater(model, RATE)
    batches = wb.Batches(rows, len(rows), transformers.DataCollatorForSeq2Seq(tokenizer), shuffle=False)
    if compiled:
        for name, module in model.named_modules():
            if name.endswith((".mlp", "norm")):
                module.compile(dynamic=True)
    while True:
        for batch in batches:
            with work.autocast(device):
                loss = step.backward(batch).loss
            update()
            yield facts | {"loss": loss}


def trainer(work, micro_rows):
    import transformers

    model, tokenizer, rows, facts = load(work)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **_settings(work, micro_rows))
        collate = transformers.DataCollatorForSeq2Seq(tokenizer)
        _train(transformers.Trainer(model, arguments, data_collator=collate, train_dataset=rows), facts)


def trl(work, micro_rows, padding_free):
    import datasets
    import trl

    model, tokenizer, rows, facts = load(work)
    changes = {"padding_free": True, "train_sampling_strategy": "random"} if padding_free else {}
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(folder, max_length=None, **_settings(work, micro_rows) | changes)
        data = datasets.Dataset.from_list(rows)
        _train(trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer), facts)


def _settings(work, micro_rows):
    return {
        "per_device_train_batch_size": micro_rows,
        "gradient_accumulation_steps": work.rows // micro_rows,
        "train_sampling_strategy": "batch_rebalance",
        "max_steps": 1000,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": False,
        "bf16": work.precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _train(trainer, facts):
    import transformers

    class Pause(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            workers.pause(facts | {"loss": logs["loss"]})

    trainer.add_callback(Pause())
    trainer.train()
