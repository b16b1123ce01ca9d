"""Every drop-in refuses BatchNorm over several passes, unless it is asked for by name."""

import accelerate
import lightning
import pytest
import sentence_transformers as st
import tiny
import torch
from integrations import kit
from sentence_transformers.sentence_transformer import losses
from torch import nn
from transformers import default_data_collator

import wholebatch as wb
from wholebatch.integrations import accelerate as for_accelerate
from wholebatch.integrations import lightning as for_lightning
from wholebatch.integrations.grad_cache import GradCache
from wholebatch.integrations.sentence_transformers import Cached, CachedMultipleNegativesRankingLoss
from wholebatch.integrations.transformers import Trainer

X = torch.linspace(0, 20, 24).sin().view(8, 3)
ROWS = [{"x": x} for x in X]
MEAN = wb.Mean(lambda model, x: model(x)["loss"] * len(x), len)


class Normalised(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2), nn.Sigmoid())

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}

    def training_step(self, batch, index):
        return self.step.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def in_trainer(model, **options):
    Trainer(model, kit.arguments(max_steps=1), train_dataset=ROWS, **options).train()


def in_accelerate(model, **options):
    for_accelerate.Step(accelerate.Accelerator(cpu=True), model, MEAN, micro_rows=4, **options).backward(X)


def in_lightning(model, **options):
    model.step = for_lightning.Step(model, MEAN, micro_rows=4, **options)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(accelerator="cpu", max_steps=1, **quiet).fit(model, torch.utils.data.DataLoader(X, 8))


def in_grad_cache(model, **options):
    GradCache([model.layers], 4, lambda x: x.square().mean(), **options)(X)


def in_sentence_transformers(make):
    def run(model, **options):
        encoder = st.SentenceTransformer(tiny.model("bert"), device="cpu").train()
        encoder[0].auto_model.embeddings.word_embeddings.register_forward_hook(
            lambda _, args, output: output + model.layers(output.mean(1)[:, :3]).sum(1)[:, None, None]
        )
        encoder[0].normalised = model.layers
        features = [encoder.preprocess(["w1", "w2", "w3", "w4"]) for _ in range(2)]
        make(encoder, mini_batch_size=2, **options)(features, torch.arange(4.0)).backward()

    return run


def every_drop_in():
    cached = (CachedMultipleNegativesRankingLoss, lambda model, **options: Cached(losses.CoSENTLoss(model), **options))
    for run in (in_trainer, in_accelerate, in_lightning, in_grad_cache, *map(in_sentence_transformers, cached)):
        with pytest.raises(ValueError, match='batch_norm="per-pass"'):
            run(Normalised())
        run(model := Normalised(), batch_norm="per-pass")
        assert model.layers[1].num_batches_tracked >= 2, run


def test_several_passes_need_the_option():
    kit.run(1, every_drop_in)


def one_pass_each():
    arguments = kit.arguments(per_device_train_batch_size=3, gradient_accumulation_steps=1)
    rows = [{"x": x} for x in X.double()]
    trainer = Trainer(Normalised().double(), arguments, train_dataset=rows)
    kit.assert_trains_exactly(trainer, rows, lambda model, rows: model(default_data_collator(rows)["x"])["loss"], 1e-6)


def test_the_trainer_normalises_over_all_processes_with_one_pass_on_each():
    kit.run(2, one_pass_each)
