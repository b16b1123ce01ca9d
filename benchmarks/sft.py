"""LoRA fine-tuning with transformers' Trainer, TRL and wholebatch: seconds per step, peak memory and losses.

    python benchmarks/sft.py gsm8k/train.jsonl

The file has one JSON object per line, with `question` and `answer`. Every step trains on the same rows, so each
contender sees the same global batch whatever its sampler does, and the losses after the first show that the updates
agree too.
"""

import json
import random
import tempfile
import time
from functools import partial
from itertools import pairwise

import harness

RATE = 2e-4


def load(options):
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = []
    for line in random.Random(0).sample(options.data.read_bytes().splitlines(), options.batch_size):
        row = json.loads(line)
        turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        prompt = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"])
        text = tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapter).train(), tokenizer, rows


def run_wholebatch(options, model, tokenizer, rows, fast=True):
    import torch
    import transformers

    import wholebatch as wb

    step = wb.Step(model.to(wb.init()), wb.losses.causal_lm(fast=fast))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATE, weight_decay=0.0, fused=True)
    log = []
    for _ in range(options.steps):
        loss = step.backward(wb.Rows(rows, transformers.DataCollatorForSeq2Seq(tokenizer))).loss
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        log.append((time.perf_counter(), loss))
    return log


def run_trainer(options, model, tokenizer, rows):
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **settings(options))
        collate = transformers.DataCollatorForSeq2Seq(tokenizer)
        return train(transformers.Trainer(model, arguments, data_collator=collate, train_dataset=rows))


def run_trl(options, model, tokenizer, rows, **changes):
    import datasets
    import trl

    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(folder, max_length=None, **settings(options) | changes)
        data = datasets.Dataset.from_list(rows)
        return train(trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer))


def settings(options):
    return {
        "per_device_train_batch_size": options.micro_rows,
        "gradient_accumulation_steps": options.batch_size // options.micro_rows,
        "train_sampling_strategy": "batch_rebalance",
        "max_steps": options.steps,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": False,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train(trainer):
    import transformers

    log = []

    class Record(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "loss" in logs:
                log.append((time.perf_counter(), logs["loss"]))

    trainer.add_callback(Record())
    trainer.train()
    return log


CONTENDERS = {
    "trainer": run_trainer,
    "trl-padded": run_trl,
    "trl": partial(run_trl, padding_free=True, train_sampling_strategy="random"),
    "wholebatch": run_wholebatch,
    "wholebatch-unshared": partial(run_wholebatch, fast={"trim", "pack", "varlen", "head", "lora"}),
}


def main():
    parser = harness.parser(__doc__, CONTENDERS, default=["trainer", "trl", "wholebatch"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--micro-rows", type=int, default=4, help="the micro-batch size of Trainer and TRL")
    options = parser.parse_args()
    if options.batch_size % options.micro_rows:
        parser.error("--micro-rows must divide --batch-size")
    if not options.child:
        return harness.run(options, CONTENDERS)
    # Trainer owns its loop and cannot yield between steps, so these contenders note the times themselves.
    ends, losses = zip(*CONTENDERS[options.child](options, *load(options)), strict=True)
    seconds = [after - before for before, after in pairwise(ends)]
    print("\n" + json.dumps({"seconds": seconds, "losses": losses, "peak_bytes": harness.peak_bytes()}))


if __name__ == "__main__":
    main()
