"""The step by itself: its overhead, a very large loss, and the machine's own speed."""

import time

import torch
import torch.nn.functional as F

import wholebatch as wb
from benchmarks.speed import sft
from benchmarks.speed.work import updater


def one_pass(work, plain):
    """The same model and loss in a plain loop and in a step, without any of wholebatch's rewrites."""
    model, collate, rows, facts = sft.load(work)
    model.to(device := wb.init())
    batch, update = collate(rows), updater(model, sft.RATE)

    def count(micro):
        return (micro["labels"][:, 1:] != -100).sum()

    objective = wb.Mean(lambda model, micro: model(**micro, num_items_in_batch=1).loss, count)
    step = None if plain else wb.Step(model, objective, micro_rows=len(rows))
    while True:
        with work.autocast(device):
            loss = step.backward(batch).loss if step else model(**{k: v.to(device) for k, v in batch.items()}).loss
        if plain:
            loss.backward()
        update()
        yield facts | {"loss": loss.item() if plain else loss}


def large_loss(rows, width):
    """InfoNCE on given vectors. A learned factor for each coordinate stands for the encoder."""
    model = torch.nn.ParameterList([torch.ones(width)]).to(wb.init())
    objective = wb.losses.info_nce(lambda model, micro: model[0] * micro["table"](micro["row"]))
    step = wb.Step(model, objective, micro_rows=1024, memory=1e9 if model[0].is_cpu else None)
    # Few enough vectors that the inputs take no memory of their own: a row is the sum of two.
    table = torch.randn(1024, width, generator=torch.Generator().manual_seed(0)).to(model[0].device)

    def vectors(row):
        return F.embedding(row % 512, table) + F.embedding(512 + row // 512 % 512, table)

    for size in [min(rows, 1024), *[rows] * 1000]:
        ids = torch.arange(size)
        stream = wb.Rows(range(size), lambda some: {"row": torch.tensor(some), "table": vectors})
        loss = step.backward({"query": stream, "positive": stream, "query_id": ids, "positive_id": ids}).loss
        yield {"loss": loss, "rows": size, "flops": 6 * size * size * width}


def products(size, precision):
    """The fastest of some square matrix products, in FLOP/s."""
    device, dtype = wb.init(), torch.bfloat16 if precision == "bf16" else torch.float32
    left, right, result = torch.randn(3, size, size, device=device).to(dtype)
    while True:
        seconds = []
        for second in [right, right.T] * 3:
            start = time.perf_counter()
            torch.mm(left, second, out=result)[0, 0].item()
            seconds.append(time.perf_counter() - start)
        yield {"rate": 2 * size**3 / min(seconds)}
