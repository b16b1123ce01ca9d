"""Small float64 models, their objectives, and the same losses written as one plain pass."""

import copy
import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import wholebatch as wb

VOCABULARY = 13


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def gradients(model):
    return {name: None if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}


def reference(model, loss):
    """The value and the gradients of `loss(model)`, on a copy."""
    model = copy.deepcopy(model)
    model.zero_grad()
    value = loss(model)
    value.backward()
    return value.item(), gradients(model)


def assert_same(found, expected, tolerance=1e-9):
    assert found.keys() == expected.keys()
    for name, grad in expected.items():
        if grad is None:
            assert found[name] is None, name
        else:
            assert found[name] is not None, name
            error = (found[name].to_dense() - grad.to_dense()).norm() / grad.to_dense().norm().clamp(min=1e-4)
            assert error <= tolerance, f"{name}: relative error {error:.2g}"


def examples(generator: random.Random, rows):
    made = []
    for _ in range(rows):
        ids = [generator.randrange(1, VOCABULARY) for _ in range(generator.randint(1, 9))]
        made.append({"input_ids": ids, "labels": [generator.choice([-100, *range(3)]) for _ in ids]})
    return made


def collate(rows):
    width = max((len(row["input_ids"]) for row in rows), default=1)

    def pad(lists, value):
        return torch.tensor([x + [value] * (width - len(x)) for x in lists], dtype=torch.long).view(len(rows), width)

    return {
        "input_ids": pad([row["input_ids"] for row in rows], 0),
        "attention_mask": pad([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": pad([row["labels"] for row in rows], -100),
    }


def my_share(generator: random.Random, rows):
    """This rank's run of `rows`, from a random division in which shares are often empty."""
    rank, world = place()
    cuts = [generator.choice([0, len(rows), *[generator.randint(0, len(rows))] * 3]) for _ in range(world - 1)]
    bounds = [0, *sorted(cuts), len(rows)]
    return rows[bounds[rank] : bounds[rank + 1]]


def any_form(generator: random.Random, rows, collate=collate):
    form, size = generator.choice(["collated", "rows", "window"]), generator.randint(1, 4)
    if form == "collated":
        return collate(rows)
    if form == "rows":
        return wb.Rows(rows, collate)
    return next(wb.windows([collate(rows[i : i + size]) for i in range(0, len(rows), size)], 99), [])


def any_limits(generator: random.Random):
    limits = generator.choice([{}, {"micro_rows": generator.randint(1, 5)}, {"micro_tokens": generator.randint(1, 30)}])
    return limits | generator.choice([{}, {"memory": 1}])


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 6)
        self.mix = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(6, 3)
        self.double()

    def forward(self, batch):
        return self.head(self.mix(self.embed(batch["input_ids"]).cumsum(1)))

    def pooled(self, batch):
        mask = batch["attention_mask"].unsqueeze(-1)
        return F.normalize((self(batch) * mask).sum(1) / mask.sum(1), dim=-1)


def tagging_total(model, micro):
    return F.cross_entropy(model(micro).flatten(0, 1), micro["labels"].flatten(), reduction="sum")


def tagging_count(micro):
    return (micro["labels"] != -100).sum()


def tagging():
    return wb.Mean(tagging_total, tagging_count)


def plain_tagging(rows):
    batch = collate(rows)
    return lambda model: F.cross_entropy(model(batch).flatten(0, 1), batch["labels"].flatten())


class Towers(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.query, self.doc = Tagger(dropout), Tagger(dropout)
        self.scale = nn.Parameter(torch.tensor([0.7], dtype=torch.float64))
        self.bias = nn.Parameter(torch.tensor([-0.3], dtype=torch.float64))

    def forward(self, side, batch):
        return getattr(self, side).pooled(batch)


def matching_loss(model, batch):
    scores = model.scale.exp() * batch["query"] @ batch["doc"].T + model.bias
    return F.cross_entropy(scores, batch["target"]) + F.softplus(scores).mean()


def matching():
    encoders = {"query": lambda model, micro: model("query", micro), "doc": lambda model, micro: model("doc", micro)}
    return wb.Coupled(encoders, matching_loss)


def plain_matching(queries, docs, targets):
    def loss(model):
        batch = {"query": model("query", collate(queries)), "doc": model("doc", collate(docs))}
        return matching_loss(model, batch | {"target": torch.tensor(targets)})

    return loss


def mean_case(generator: random.Random):
    """A random global batch: this rank's share of it, and its plain loss."""
    rows = examples(generator, generator.randint(1, 12))
    rows[0]["labels"][0] = 1
    return any_form(generator, my_share(generator, rows)), plain_tagging(rows)


def coupled_case(generator: random.Random):
    queries, docs = examples(generator, generator.randint(1, 8)), examples(generator, generator.randint(2, 12))
    targets = [generator.randrange(len(docs)) for _ in queries]
    batch = {
        "query": any_form(generator, my_share(generator, queries)),
        "doc": any_form(generator, my_share(generator, docs)),
        "target": torch.tensor(my_share(generator, targets), dtype=torch.long),
    }
    return batch, plain_matching(queries, docs, targets)
