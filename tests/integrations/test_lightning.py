"""The Lightning drop-in against one plain pass, under automatic and manual optimisation."""

import copy
from contextlib import nullcontext

import lightning
import pytest
import torch
import toys
from integrations import kit
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import wholebatch as wb
from wholebatch.integrations.lightning import Step, windows


def total(module, micro):
    return toys.tagging_total(module.tagger, micro)


class Module(lightning.LightningModule):
    def __init__(self, loader, automatic=True):
        super().__init__()
        self.tagger, self.unused = toys.Tagger(), torch.nn.Linear(1, 1)
        self.loader, self.automatic_optimization = loader, automatic
        self.step = Step(self, wb.Mean(total, toys.tagging_count))
        self.states, self.losses = [], []

    def train_dataloader(self):
        return self.loader()

    def training_step(self, batch, index):
        if self.automatic_optimization:
            return self.step.loss(batch)
        self.step.backward(batch)
        self.optimizers().step()
        self.optimizers().zero_grad()

    def validation_step(self, batch, index):
        result = self.step.evaluate(batch)
        self.log("validation", result.loss, batch_size=result.counts["loss"])

    def on_before_optimizer_step(self, optimizer):
        self.states.append(kit.state(self.tagger))
        self.losses.append(self.step.result.loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(**options):
    world = toys.place()[1]
    strategy = DDPStrategy(cluster_environment=LightningEnvironment()) if world > 1 else "auto"
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(accelerator="cpu", devices=world, strategy=strategy, max_epochs=2, **quiet | options)


def fit(loader, batches, automatic=True, accumulate=1):
    module, rows = Module(loader, automatic), kit.tagged()
    made = trainer(accumulate_grad_batches=accumulate)
    made.fit(module, val_dataloaders=DataLoader(rows, 4, collate_fn=toys.collate))
    losses = kit.assert_exact(toys.Tagger(), module.states, batches, kit.tagging, 1e-9)
    assert module.losses == pytest.approx(losses)
    assert made.callback_metrics["validation"].item() == pytest.approx(kit.tagging(module.tagger, rows).item())
    return module


def loops():
    rank, world = toys.place()
    rows = kit.tagged()
    batches = kit.global_batches(rows, 6 * world, epochs=2)

    def unshuffled(rows, size):
        # Lightning would give an unshuffled loader a shuffling sampler.
        sampler = DistributedSampler(rows, shuffle=False)
        return DataLoader(rows, size, sampler=sampler, collate_fn=toys.collate)

    fit(lambda: unshuffled(rows, 2), batches, accumulate=3)
    sampler = type("Kept", (BatchSampler,), {})(
        range(len(rows)), 20, False
    )  # Lightning discards one of the base class.
    fit(lambda: DataLoader(rows, batch_sampler=sampler, collate_fn=toys.collate), [rows, rows])
    fit(lambda: DataLoader(rows, 20, collate_fn=toys.collate), [rows, rows])
    mine = [rows[:15], rows[15:]][rank]
    uneven = [rows[:6] + rows[15:] * (world - 1), rows[6:12], rows[12:15]] * 2
    for automatic in (True, False):
        fit(lambda: unshuffled(rows, 6), batches, automatic)
        fit(lambda: windows(unshuffled(rows, 2), 3), batches, automatic)
        fit(lambda: wb.Batches(rows, 6 * world, toys.collate, shuffle=False), batches, automatic)
        fit(lambda: windows(DataLoader(mine, 2, collate_fn=toys.collate), 3), uneven, automatic)
        module = fit(lambda: windows(DataLoader(kit.Stream(mine), 2, collate_fn=toys.collate), 3), uneven, automatic)
    module.trainer = None
    twin = copy.deepcopy(module)
    assert twin.step._module is twin


@kit.WORLDS
def test_each_optimizer_step_equals_one_plain_pass(world):
    kit.run(world, loops)


def scaled():
    rows = kit.tagged()
    for automatic in (True, False):
        module = Module(lambda: wb.Batches(rows, 6, toys.collate, shuffle=False), automatic).float()
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
        trainer(plugins=[precision], limit_val_batches=0).fit(module)
        kit.assert_exact(toys.Tagger().float(), module.states, kit.global_batches(rows, 6, 2), kit.tagging, 2e-2)


def test_fp16_gradients_are_scaled_once():
    kit.run(2, scaled)


class Backwards(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def repeating():
    class First(Module):
        def training_step(self, batch, index):
            return self.step.loss(batch.get("first", batch))

    def nested(rows):
        batch = toys.collate(rows)
        return batch | {"flat": batch["input_ids"].flatten()}

    for rows in (kit.tagged(9), kit.tagged(8)):
        plain = DataLoader(rows, 4, collate_fn=toys.collate)
        custom = DataLoader(rows, batch_sampler=Backwards(plain.sampler, 4, False), collate_fn=toys.collate)
        for loader in [{"first": plain, "second": plain}, custom] + [DataLoader(rows, 4, collate_fn=nested)] * (
            len(rows) % 2
        ):
            module = First(lambda loader=loader: loader)
            with pytest.raises(ValueError, match=r"windows\(loader, 1\)") if len(rows) % 2 else nullcontext():
                trainer(limit_val_batches=0).fit(module)
            assert bool(module.states) != len(rows) % 2


def test_repeated_rows_that_cannot_be_left_out_are_refused_before_training():
    kit.run(2, repeating)


def validated():
    class Several(Module):
        def validation_step(self, batch, index, dataloader_idx):
            super().validation_step(batch, index)

    module, parts = Several(None), [kit.tagged(9), kit.tagged(5)]
    found = trainer().validate(module, [DataLoader(rows, 2, collate_fn=toys.collate) for rows in parts], verbose=False)
    expected = [kit.tagging(module.tagger, rows).item() for rows in parts]
    assert [value for logged in found for value in logged.values()] == pytest.approx(expected)


def test_each_of_several_validation_loaders_counts_its_rows_once():
    kit.run(2, validated)


def misuse():
    class Backward(Module):
        def training_step(self, batch, index):
            self.step.backward(batch)

    with pytest.raises(RuntimeError, match="automatic_optimization = False"):
        trainer(limit_val_batches=0).fit(Backward(lambda: wb.Batches(kit.tagged(), 6, toys.collate)))

    class Adding(Module):
        def training_step(self, batch, index):
            return self.step.loss(batch) + self.unused.weight.sum()

    with pytest.raises(ValueError, match="every term into the objective"):
        trainer(limit_val_batches=0).fit(Adding(lambda: wb.Batches(kit.tagged(), 6, toys.collate)))


def test_a_gradient_that_would_be_cleared_or_not_reduced_is_refused():
    kit.run(1, misuse)


def predicted():
    class Predicting(Module):
        def predict_step(self, batch, index):
            return self.step.map(lambda module, micro: module.tagger(micro), batch)

    module, rows = Predicting(None), kit.tagged()
    [found] = trainer().predict(module, DataLoader(rows, len(rows), collate_fn=toys.collate))
    torch.testing.assert_close(found, module.tagger(toys.collate(rows)))


def test_map_serves_prediction():
    kit.run(1, predicted)
