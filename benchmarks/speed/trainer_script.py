"""An ordinary script for LoRA with Trainer, which does what `wholebatch sft --no-shuffle` does with the same flags."""

import argparse

import datasets
import peft
import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
for flag in ("--model", "--data", "--out"):
    parser.add_argument(flag, required=True)
for flag in ("--batch-size", "--steps", "--lora-rank", "--micro-batch"):
    parser.add_argument(flag, type=int, required=True)
options = parser.parse_args()
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)


def tokenise(rows):
    asked = [[{"role": "user", "content": question}] for question in rows["question"]]
    chats = [
        [*turns, {"role": "assistant", "content": text}] for turns, text in zip(asked, rows["answer"], strict=True)
    ]
    prompts = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    texts = [text.rstrip() for text in tokenizer.apply_chat_template(chats, tokenize=False)]
    ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
    labels = [[-100] * len(prompt) + row[len(prompt) :] for prompt, row in zip(prompts, ids, strict=True)]
    return {"input_ids": ids, "labels": labels, "length": [len(row) for row in ids]}


class InFileOrder(transformers.Trainer):
    def _get_train_sampler(self, *args):
        sampler = super()._get_train_sampler(*args)
        sampler.shuffle = False
        return sampler


def collate(rows):
    return pad([{key: row[key] for key in ("input_ids", "labels")} for row in rows])


data = datasets.Dataset.from_json(options.data)
data = data.map(tokenise, batched=True, remove_columns=data.column_names)
pad = transformers.DataCollatorForSeq2Seq(tokenizer)
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
rank = options.lora_rank
adapter = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
arguments = transformers.TrainingArguments(
    options.out,
    per_device_train_batch_size=options.micro_batch,
    gradient_accumulation_steps=options.batch_size // options.micro_batch,
    train_sampling_strategy="batch_rebalance",
    remove_unused_columns=False,  # Or the sampler would not find the lengths, and would read every row for them.
    max_steps=options.steps,
    learning_rate=2e-4,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
trainer = InFileOrder(peft.get_peft_model(model, adapter), arguments, data_collator=collate, train_dataset=data)
trainer.train()
trainer.save_model()
trainer.save_state()
