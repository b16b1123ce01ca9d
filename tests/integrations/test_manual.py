"""Each block of code in the page on drop-ins runs, given the names that it takes for granted."""

import copy
import re
from pathlib import Path

import accelerate
import lightning
import peft
import pytest
import sentence_transformers as st
import tiny
import torch
import torch.nn.functional as F
import toys
import trl
from datasets import Dataset
from integrations import heads, kit, trl_cases
from sentence_transformers.sentence_transformer import losses
from torch.utils.data import DataLoader

import wholebatch as wb
from wholebatch.integrations.transformers import Trainer

PAGE = (Path(__file__).parents[2] / "docs/drop-ins.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def run(code, **names):
    names |= {"F": F, "Trainer": Trainer, "lightning": lightning, "torch": torch, "trl": trl, "wb": wb}
    exec(code, names)
    return names


def assert_trains(model, train):
    before = copy.deepcopy(model.state_dict())
    train()
    assert any(not torch.equal(value, before[name]) for name, value in model.state_dict().items())


def in_trainer(code, model, **names):
    assert_trains(model, lambda: run(code, model=model, args=kit.arguments(num_train_epochs=1), **names))


def stock_loss(code):
    in_trainer(code, heads.llama(), collate=heads.collate, rows=heads.rows("words", 4))


def class_weights(code):
    weights = torch.tensor([1.0, 2.0, 3.0]).double()
    in_trainer(code, heads.classifier(), collate=heads.collate, rows=heads.rows("class", 4), weights=weights)


def coupled(code):
    texts = kit.tagged(8)
    rows = [{"query": query, "positive": positive} for query, positive in zip(texts[:4], texts[4:], strict=True)]
    in_trainer(code, toys.Tagger(), rows=rows, tokenize=toys.collate, encode=toys.Tagger.pooled)


def pairs(code):
    model, args = heads.llama().float(), kit.arguments(trl.DPOConfig, bf16=False, max_steps=1)
    names = {"pairs": trl_cases.pairs(), "tokenizer": tiny.tokenizer(), "lora": peft.LoraConfig()}
    run(code, model=model, args=args, **names)
    assert any(parameter.any() for name, parameter in model.named_parameters() if "lora_B" in name)


def mixin(code):
    model, data = heads.llama().float(), Dataset.from_list(heads.rows("words", 4))
    arguments = kit.arguments(trl.SFTConfig, bf16=False, dataset_kwargs={"skip_prepare_dataset": True})
    trainer = run(code)["Trainer"](model, arguments, train_dataset=data, processing_class=tiny.tokenizer())
    assert_trains(model, trainer.train)


def accelerated(code):
    model, accelerator = toys.Tagger(), accelerate.Accelerator(cpu=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    names = {"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer), "objective": toys.tagging()}
    names["loader"] = DataLoader(kit.tagged(4), 2, collate_fn=toys.collate)
    assert_trains(model, lambda: run(code, accelerator=accelerator, model=model, optimizer=optimizer, **names))


def sentences(code):
    model = st.SentenceTransformer(tiny.model("bert"), device="cpu")
    loss = run(code, model=model, losses=losses)["loss"]
    loss([model.preprocess(["w1", "w2 w3"]), model.preprocess(["w4 w5", "w6"])], torch.tensor([0.0, 1.0])).backward()
    assert next(model.parameters()).grad.any()


def lightning_module(code):
    objective = wb.Mean(lambda module, micro: toys.tagging_total(module.model, micro), toys.tagging_count)
    module = run(code, objective=objective)["Module"](toys.Tagger())
    loader = DataLoader(kit.tagged(4), 2, collate_fn=toys.collate)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    assert_trains(module, lambda: trainer.fit(module, loader, loader))
    assert trainer.callback_metrics["loss"] > 0


def grad_cache(code):
    query, doc, x, y = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2), torch.randn(20, 3), torch.randn(20, 3)
    loss = run(code, query_encoder=query, doc_encoder=doc, queries=x, documents=y)["loss"]
    torch.testing.assert_close(loss, F.cross_entropy(query(x) @ doc(y).T, torch.arange(20)))


READERS = [stock_loss, class_weights, coupled, pairs, mixin, accelerated, sentences, lightning_module, grad_cache]


@pytest.mark.parametrize("reader", READERS, ids=lambda reader: reader.__name__)
def test_block(reader):
    kit.run(1, reader, dict(zip(READERS, BLOCKS, strict=True))[reader])
