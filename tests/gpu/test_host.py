"""What the host does during a step: how often it waits, how it copies, and what it makes cuDNN plan."""

import language_models as lm
import pytest
import simulated_cuda
import torch
import transformers
from torch import nn

import wholebatch as wb
from benchmarks.on_device import waits
from wholebatch.batching import pytree

DEVICE, ROWS = torch.device("cuda"), lm.examples()
counted = pytest.mark.skipif(not simulated_cuda.ACTIVE, reason="only the simulated device counts this")


def embed(model, micro):
    return model(**micro).last_hidden_state[:, 0]


def texts(rows):
    return {key: value for key, value in lm.collate(rows).items() if key != "labels"}


def tower(model, micro):
    return model(micro)


def case(name):
    pairs, vectors = {"query": texts(ROWS), "positive": texts(ROWS[1:] + ROWS[1:2])}, torch.randn(3, 7, 4)
    ids = {"caption_id": torch.arange(7), "image_id": torch.arange(7), "row_ids": torch.randint(7, (7, 3))}
    choices = {"caption": vectors[0], "image": vectors[1], "label": vectors[2, :, :2].softmax(1), **ids}
    summed = wb.Mean(lambda model, x: model(x).sum(), lambda x: x.isfinite().sum())
    return {
        "sft": lambda: (lm.adapt(lm.build("llama")), wb.losses.causal_lm(), wb.Rows(ROWS, lm.collate)),
        "pairs": lambda: (
            lm.build("llama"),
            wb.losses.token_loss(
                lambda x, rows: (x * rows["entropy"]).sum(),
                lambda rows: len(rows["labels"]),
                group_size=2,
                statistics=True,
            ),
            wb.Rows(lm.tree(3), lm.collate),
        ),
        "sft, on the device": lambda: (
            lm.build("llama"),
            wb.losses.causal_lm(),
            pytree.fresh(lm.collate(ROWS), DEVICE),
        ),
        "embed": lambda: (lm.build("bert", transformers.AutoModel), wb.losses.info_nce(embed, symmetric=True), pairs),
        "embed, related": lambda: (
            nn.Linear(4, 4),
            wb.losses.info_nce(tower, symmetric=True, related=torch.randint(7, (20, 2))),
            {"query": vectors[0], "positive": vectors[1], "query_id": torch.arange(7), "positive_id": torch.arange(7)},
        ),
        "clip, related": lambda: (
            nn.Linear(4, 4),
            wb.losses.clip(tower, tower, scale=3, related=torch.randint(7, (20, 2))),
            {"caption": vectors[0], "image": vectors[1], "pair_ids": torch.randint(4, (7, 2))},
        ),
        "prefer": lambda: (
            nn.Linear(4, 4),
            wb.losses.preference(tower, tower, scale=3, in_batch_negatives=True),
            choices,
        ),
        "own, on the device": lambda: (nn.Linear(4, 4), summed, vectors[0].to(DEVICE)),
    }[name]()


CASES = {
    "sft": 2,  # One is for the replays of passes that others read.
    "pairs": 2,
    "sft, on the device": 3,
    "embed": 3,
    "embed, related": 2,
    "clip, related": 2,
    "prefer": 2,
    "own, on the device": 2,
}


@pytest.mark.parametrize("name", CASES)
def test_the_host_waits_no_more_often_for_more_passes(name):
    model, objective, batch = case(name)
    for rows in (4, 1):
        step = wb.Step(model.to(DEVICE), objective, micro_rows=rows, memory=1)
        with torch.autocast("cuda", torch.bfloat16):
            step.backward(batch)
            with waits() as found:
                step.backward(batch)
        assert 1 <= len(found) <= CASES[name], found


@counted
@pytest.mark.parametrize("name", CASES)
def test_copies_are_from_pinned_memory(name):
    from simulated_cuda import counts

    model, objective, batch = case(name)
    step = wb.Step(model.to(DEVICE), objective, micro_rows=2, memory=1)
    with torch.autocast("cuda", torch.bfloat16):
        step.backward(batch)
        counts.reset()
        step.backward(batch)
    assert not counts.pageable


@counted
@pytest.mark.parametrize("fast", [True, False])
def test_padded_passes_give_cudnn_no_shape_to_plan(fast):
    from simulated_cuda import counts

    model = lm.build("bert", transformers.AutoModel).to(DEVICE)
    objective = wb.Mean(lambda model, micro: embed(model, micro).sum(), lambda micro: len(micro["input_ids"]))
    counts.reset()
    with torch.autocast("cuda", torch.bfloat16):
        wb.Step(model, objective, micro_rows=2, fast=fast).backward(wb.Rows(ROWS, texts))
    assert len(counts.cudnn_plans) == (0 if fast else 4) and torch.backends.cuda.cudnn_sdp_enabled()


def test_memory_under_a_window_is_linear_in_the_length(monkeypatch):
    model, peaks = lm.build("mistral", max_position_embeddings=8192).to(DEVICE), []
    step = wb.Step(model, wb.losses.causal_lm())
    with torch.autocast("cuda", torch.bfloat16):
        step.backward({"input_ids": lm.collate(ROWS)["input_ids"]})
        if simulated_cuda.ACTIVE:
            monkeypatch.setattr("simulated_cuda.counts.dry", True)
        for length in (8192, 32_768):
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            step.backward({"input_ids": torch.ones(1, length, dtype=torch.long)})
            peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < 4.5 * peaks[0]


def test_map_brings_its_rows_to_the_host_with_one_wait():
    model, x = nn.Linear(4, 4).to(DEVICE), torch.randn(7, 4)
    step = wb.Step(model, wb.losses.info_nce(embed), micro_rows=2)
    step.map(tower, x)  # The first call also looks for passes that change the model.
    with waits() as found:
        mapped = step.map(tower, x)
    assert len(found) == 1, found
    torch.testing.assert_close(mapped, model(x.to(DEVICE)).cpu())
