"""Contrastive training. A step is tokenising, the gradient, clipping and AdamW."""

import copy
import json
import tempfile
from functools import cache
from itertools import count, cycle
from pathlib import Path

import torch

from benchmarks.speed import workers
from benchmarks.speed.work import attention_flops, linear_flops, prepared, updater

RATE, WARM_UP_ROWS = 2e-5, 16


def pairs(work):
    """Rows that repeat a text, but for case and spaces, are left out: the two losses treat repeats differently."""
    rows, seen = [], set()
    for row in work.read():
        texts = row["question"], row["answer"]
        if seen.isdisjoint(plain := ["".join(text.lower().split()) for text in texts]):
            seen.update(plain)
            rows.append(texts)
    if len(rows) < work.rows:
        raise ValueError(f"{work.data} has only {len(rows)} distinct pairs, and {work.rows} are needed.")
    return rows[:: len(rows) // work.rows][: work.rows]


def train(work, model, tokenise, backward, prefetcher=iter):
    """The first step is of a few rows without dropout, so contenders must agree on its loss."""
    rows, update, core = tuple(pairs(work)), updater(model, RATE), model[0].auto_model
    texts = [text for row in rows for text in row]
    lengths = [len(ids) for ids in model.tokenizer(texts, truncation=True, max_length=work.max_length)["input_ids"]]
    flops = linear_flops(core.encoder) * sum(lengths) + attention_flops(core.config, lengths, causal=False)
    facts = {"rows": len(rows), "tokens": sum(lengths), "flops": flops}
    tokenise = cache(tokenise) if work.ahead else tokenise
    for step, batch in enumerate(prefetcher(tokenise(rows if step else rows[:WARM_UP_ROWS]) for step in count())):
        model.train(work.dropout and step > 0)
        yield facts | backward(batch) | {"norm": update(), "random": model.training}


def sentence_transformers(work, tokens):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
    from sentence_transformers.util import batch_to_device

    # transformers would otherwise fetch kernels for a GPU from the hub, and fail offline.
    model = SentenceTransformer(work.model, model_kwargs={"dtype": torch.float32, "use_kernels": False})
    model.max_seq_length = work.max_length
    model.forward = work.autocast(model.device)(model.forward)  # As in its trainer, the loss is outside autocast.
    # Beside a number of tokens, `mini_batch_size` only cuts the loss, by default into many small pieces.
    cached = CachedMultipleNegativesRankingLoss(model, mini_batch_size=1024, mini_batch_num_tokens=tokens)

    def tokenise(rows):
        return [model.preprocess(list(texts)) for texts in zip(*rows, strict=True)]

    def backward(columns):
        loss = cached([batch_to_device(dict(column), model.device) for column in columns], None)
        loss.backward()
        return {"loss": loss.item()}

    return train(work, model, tokenise, backward)


def wholebatch(work, **options):
    """The encoder, the objective and the allocator of `wholebatch embed`."""
    import wholebatch as wb
    from wholebatch.batching.heap import keep_freed_memory
    from wholebatch.batching.plan import divide
    from wholebatch.distributed.communicator import Communicator
    from wholebatch.models.config import ModelConfig
    from wholebatch.models.embedding_model import EmbeddingModel

    keep_freed_memory()
    config = ModelConfig(work.model, max_length=work.max_length)
    encoder, comm = EmbeddingModel(config, device := wb.init()), Communicator()
    step = wb.Step(encoder.model.to(device), wb.losses.info_nce(encoder.encode), **options)

    def tokenise(rows):
        costs = [sum(min(len(text) // 4, work.max_length) for text in row) for row in rows]
        queries, positives = zip(*(rows[row] for row in divide(costs, comm.size)[comm.rank]), strict=True)
        tokens = encoder.tokenizer.tokenise
        return {"query": tokens(queries, "query").rows(), "positive": tokens(positives, "document").rows()}

    def backward(batch):
        with work.autocast(device):
            loss = step.backward(batch).loss
        paths = sorted(name for name, state in step.optimizations.items() if state == "on")
        return {"loss": loss, "paths": paths, "passes": step.timer.counts.pop("passes")}

    def prefetcher(batches):
        """A step tells the batches that were prepared for it apart by their identity."""
        return prepared(step, ({name: copy.copy(rows) for name, rows in batch.items()} for batch in batches))

    return train(work, encoder.model, tokenise, backward, prefetcher if work.ahead else iter)


def command(work, size, memory):
    """`wholebatch embed` on a shuffled file of `size` rows, all long enough to be cut, so that steps do equal work."""
    from wholebatch import cli
    from wholebatch.training.prefetcher import Prefetcher

    with tempfile.TemporaryDirectory() as name:
        data, out, take = Path(name, "data.jsonl"), Path(name, "out"), Prefetcher.take
        longest = sorted(work.read(), key=lambda row: -len(row["answer"]))[:256]
        with data.open("w") as file:
            for number, row in zip(range(size), cycle(longest)):
                texts = {"question": row["question"], "answer": row["answer"][: 8 * work.max_length]}
                print(json.dumps({key: f"{number} {text}" for key, text in texts.items()}), file=file)

        def take_in_turn(prefetcher):
            if (log := out / "metrics.jsonl").exists() and (lines := log.read_text().splitlines()):
                workers.pause({"loss": json.loads(lines[-1])["loss"], "rows": work.rows, "random": True})
            return take(prefetcher)

        Prefetcher.take = take_in_turn
        flags = {"model": work.model, "data": data, "out": out, "batch-size": work.rows, "steps": 1000}
        flags |= {"max-length": work.max_length, "memory": f"{memory / 1e9:g}GB"}
        cli.main(["embed", *(f"--{flag}={value}" for flag, value in flags.items())])
    raise RuntimeError("The command ended.")
