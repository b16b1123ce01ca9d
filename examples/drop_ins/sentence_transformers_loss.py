"""The cached ranking loss in the trainer of sentence-transformers. Only the import of the loss differs.

python sentence_transformers_loss.py [MODEL], or the same under torchrun --nproc-per-node 2
"""

import sys
import tempfile

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments

from wholebatch.integrations.sentence_transformers import CachedMultipleNegativesRankingLoss

model = SentenceTransformer(sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2")
pairs = Dataset.from_list([{"anchor": f"w{index}", "positive": f"w{index + 16} " * (1 + index)} for index in range(16)])

with tempfile.TemporaryDirectory() as folder:
    arguments = SentenceTransformerTrainingArguments(
        folder,
        per_device_train_batch_size=8,
        num_train_epochs=5,
        learning_rate=3e-4,
        logging_strategy="epoch",
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    loss = CachedMultipleNegativesRankingLoss(model, gather_across_devices=True)
    trainer = SentenceTransformerTrainer(model, arguments, train_dataset=pairs, loss=loss)
    trainer.train()

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
