"""Contrastive training with sentence-transformers' cached loss and with wholebatch.

    python benchmarks/embed.py medquad/train.jsonl

The file has one JSON object per line, with `question` and `answer`. Rows that repeat a text are left out, since the
two losses treat repeats differently. A step is tokenising, the gradient, clipping and AdamW. The first loss shown is
of a few rows without dropout, where the contenders must agree; the others differ by their dropout draws.
"""

import json
from functools import partial

import harness

RATE, WARM_UP_ROWS = 2e-5, 16


def batches(options):
    """A small batch to warm up on, then the timed ones."""
    rows, seen = [], set()
    for line in options.data.read_bytes().splitlines():
        row = json.loads(line)
        if seen.isdisjoint(texts := (row["question"], row["answer"])):
            seen.update(texts)
            rows.append({"query": texts[0], "positives": [texts[1]], "negatives": []})
    size = options.batch_size
    return [rows[-WARM_UP_ROWS:], *(rows[step * size : (step + 1) * size] for step in range(options.steps - 1))]


def train(options, model, backward):
    import torch

    from wholebatch.recipes.models import set_dropout

    set_dropout(model, options.dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0.0, fused=True)
    for step, rows in enumerate(batches(options)):
        model.train(step > 0)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=options.precision == "bf16"):
            loss = backward(rows)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def sentence_transformers(options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
    from sentence_transformers.util import batch_to_device

    model = SentenceTransformer(options.model)
    model.max_seq_length = options.max_length
    cached = CachedMultipleNegativesRankingLoss(model, mini_batch_num_tokens=options.peer_tokens)

    def backward(rows):
        columns = [row["query"] for row in rows], [row["positives"][0] for row in rows]
        loss = cached([batch_to_device(model.preprocess(texts), model.device) for texts in columns], None)
        loss.backward()
        return loss.item()

    return train(options, model, backward)


def wholebatch(options, memory=None, fast=True):
    import wholebatch as wb
    from wholebatch.recipes.embed.encoder import Encoder
    from wholebatch.recipes.embed.settings import EmbedSettings

    settings = EmbedSettings(model=options.model, data="", out=options.data.parent, max_length=options.max_length)
    encoder = Encoder(settings, device := wb.init())
    objective = wb.losses.info_nce(encoder.encode)
    step = wb.Step(encoder.model.to(device), objective, memory=memory, micro_tokens=options.micro_tokens, fast=fast)

    def backward(rows):
        query = encoder.rows([row["query"] for row in rows], "query")
        positive = encoder.rows([row["positives"][0] for row in rows], "document")
        return step.backward({"query": query, "positive": positive}).loss

    return train(options, encoder.model, backward)


CONTENDERS = {
    "sentence-transformers": sentence_transformers,
    "wholebatch-2GB-no-fast": partial(wholebatch, memory=2e9, fast=False),
    "wholebatch-2GB": partial(wholebatch, memory=2e9),
    "wholebatch-16GB": partial(wholebatch, memory=16e9),
    "wholebatch": wholebatch,
}

if __name__ == "__main__":
    parser = harness.parser(__doc__, CONTENDERS, ["sentence-transformers", "wholebatch-2GB", "wholebatch"])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--dropout", type=float, help="default: the model's own")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--peer-tokens", type=int, default=1024, help="the peer's mini_batch_num_tokens")
    parser.add_argument("--micro-tokens", type=int, help="default: wholebatch chooses")
    harness.run(parser.parse_args(), CONTENDERS)
