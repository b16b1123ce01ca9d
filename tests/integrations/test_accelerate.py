"""The Accelerate drop-in against one plain pass, for each kind of loader that `prepare` makes."""

import copy

import datasets
import pytest
import torch
import toys
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from datasets.distributed import split_dataset_by_node
from integrations import kit
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from wholebatch.integrations.accelerate import Step


def loop(loader, prepare_loader=True, epochs=2, **config):
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=3, dataloader_config=DataLoaderConfiguration(**config)
    )
    model = toys.Tagger()
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / 8) / 10)
    prepared, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    step, states, rates = Step(accelerator, prepared, toys.tagging()), [], []
    windows = step.windows(accelerator.prepare(loader) if prepare_loader else loader)
    for _ in range(epochs):
        for window in windows:
            step.backward(window)
            states.append(kit.state(model))
            rates.append(scheduler.get_last_lr()[0])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert rates == pytest.approx([max(0, 1 - step / 8) / 10 for step in range(len(rates))])
    return twin, states, windows


def loaders():
    world = toys.place()[1]
    for count in (1, 13, kit.ROWS):
        rows = kit.tagged(count)
        batches = kit.global_batches(rows, 6 * world, epochs=2)
        for data in (rows, kit.Stream(rows)):
            for dispatch in (False, True):
                for split in (False, True):
                    loader = DataLoader(data, 2 * world if split else 2, collate_fn=toys.collate)
                    twin, states, windows = loop(loader, dispatch_batches=dispatch, split_batches=split)
                    kit.assert_exact(twin, states, batches, kit.tagging, 1e-9)
                    assert data is not rows or 2 * len(windows) == len(batches)
        loader = DataLoader(rows, 2, sampler=DistributedSampler(rows, shuffle=False), collate_fn=toys.collate)
        kit.assert_exact(*loop(loader, prepare_loader=False)[:2], batches, kit.tagging, 1e-9)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_every_loader_gives_the_whole_batch_gradient_and_one_scheduler_step(world):
    kit.run(world, loaders)


def shuffled_epochs():
    torch.manual_seed(toys.place()[0])  # Ranks need not be seeded alike.
    accelerator = Accelerator(cpu=True)
    step = Step(accelerator, toys.Tagger(), toys.tagging())
    windows = step.windows(accelerator.prepare(DataLoader(range(41), 2, shuffle=True)), 3)
    return [[row for window in windows for batch in window for row in batch.tolist()] for _ in range(2)]


def test_shuffled_epochs_differ_and_have_each_row_once():
    first, second = kit.run(2, shuffled_epochs)
    assert sorted(first[0] + second[0]) == sorted(first[1] + second[1]) == list(range(41))
    assert first[0] != first[1]


def epoch(step, loader):
    return [row for window in step.windows(loader, 1) for batch in window for row in batch.tolist()]


def resumed():
    step = Step(Accelerator(cpu=True), toys.Tagger(), toys.tagging())
    for data in (range(13), kit.Stream(range(13))):
        for dispatch in (False, True):
            loader = DataLoader(data, 2, shuffle=isinstance(data, range))
            options = {"dispatch_batches": dispatch, "use_seedable_sampler": True, "data_seed": 0}
            prepared = prepare_data_loader(loader, torch.device("cpu"), put_on_device=True, **options)
            prepared.set_epoch(1)
            whole = epoch(step, prepared)
            rest = skip_first_batches(prepared, 2)
            rest.set_epoch(1)
            assert epoch(step, rest) == whole[4:], (data, dispatch)


def test_skipping_batches_leaves_the_rest_of_the_epoch():
    kit.run(2, resumed)


def split_twice():
    step, rows = Step(Accelerator(cpu=True), toys.Tagger(), toys.tagging()), range(8)
    stream = split_dataset_by_node(datasets.Dataset.from_dict({"x": rows}).to_iterable_dataset(), *toys.place())
    for loader in (DataLoader(rows, 2, sampler=DistributedSampler(rows)), DataLoader(stream, 2)):
        for dispatch in (False, True):
            prepared = prepare_data_loader(loader, torch.device("cpu"), put_on_device=True, dispatch_batches=dispatch)
            with pytest.raises(ValueError, match="remove its DistributedSampler"):
                epoch(step, prepared)


def test_a_loader_that_is_split_before_it_is_prepared_is_refused():
    kit.run(2, split_twice)


def repeated():
    class Backwards(BatchSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    step, rows = Step(Accelerator(cpu=True), toys.Tagger(), toys.tagging()), torch.arange(9)
    sampler = DistributedSampler(rows)
    loaders = (
        DataLoader(rows, batch_sampler=Backwards(sampler, 2, False)),
        DataLoader(rows[:, None], None, sampler=sampler),
    )
    return [epoch(step, loader) for loader in loaders]


def test_the_repeated_row_is_left_out_under_any_batch_sampler():
    for first, second in zip(*kit.run(2, repeated), strict=True):
        assert sorted(first + second) == list(range(9))


def scaled():
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64)  # Accelerate makes one only for a GPU.
    model, rows = toys.Tagger().float(), kit.tagged()
    expected = toys.reference(model, toys.plain_tagging(rows))[1]
    prepared, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    step = Step(accelerator, prepared, toys.tagging(), micro_rows=3)
    step.backward(toys.collate(rows))
    toys.assert_same(toys.gradients(model), {name: 64 * grad for name, grad in expected.items()}, 1e-5)
    optimizer.step()
    optimizer.zero_grad()
    assert not accelerator.optimizer_step_was_skipped
    step.backward([])
    optimizer.step()
    assert accelerator.optimizer_step_was_skipped


def test_the_scaler_scales_and_skips_a_step_without_targets():
    kit.run(1, scaled)


def mapped():
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 2)), torch.randn(5, 3)
    step = Step(accelerator, accelerator.prepare(model), toys.tagging(), micro_rows=2)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model[0](x)
    torch.testing.assert_close(step.map(lambda model, x: model[0](x), x), expected)


def test_map_runs_in_the_accelerators_precision():
    kit.run(2, mapped)
