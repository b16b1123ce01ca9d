"""TRL's SFTTrainer by one import, on a small mixture of experts whose balance loss spans the whole batch.

python trl_sft.py, or torchrun --nproc-per-node 2 trl_sft.py
"""

import tempfile

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import MixtralConfig, MixtralForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig

from wholebatch.integrations.trl import SFTTrainer

words = ["<pad>", "<end>", *map(str, range(20))]
core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
counting = Dataset.from_dict({"text": [" ".join(map(str, range(index % 10, 12 + index % 7))) for index in range(30)]})

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
model = MixtralForCausalLM(MixtralConfig(vocab_size=len(words), num_hidden_layers=1, num_local_experts=4, **sizes))

with tempfile.TemporaryDirectory() as folder:
    arguments = SFTConfig(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        logging_strategy="epoch",
        save_strategy="no",
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = SFTTrainer(model, arguments, train_dataset=counting, processing_class=tokenizer)
    trainer.train()

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
