"""transformers' Trainer on a small classifier. Only the import of `Trainer` differs from a stock script.

python trainer.py, or torchrun --nproc-per-node 2 trainer.py
"""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments

from wholebatch.integrations.transformers import Trainer

torch.manual_seed(0)
config = BertConfig(vocab_size=8, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
texts = [torch.randint(1, 8, (4 + index % 9,)) for index in range(100)]
rows = [{"input_ids": ids, "labels": int(ids[0] % 2)} for ids in texts]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": torch.tensor([row["labels"] for row in rows])}


with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        logging_strategy="epoch",
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(BertForSequenceClassification(config), arguments, collate, rows)
    trainer.train()

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
