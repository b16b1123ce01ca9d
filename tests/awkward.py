"""Seeded models and batches with the habits that make a cut batch differ from a whole one."""

import math
import random
from collections import Counter

import torch
import torch._dynamo  # Checkpointing would import it in every forked process.
import torch.nn.functional as F
import toys
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

import wholebatch as wb

WIDTH, CLASSES = 4, 6


class Annealed(nn.Module):
    """Its temperature falls with each call, wherever it keeps that."""

    def __init__(self, place):
        super().__init__()
        self.place = place
        if place == "attribute":
            self.temperature = 2.0
        else:
            self.register_buffer("temperature", torch.tensor(2.0))

    def forward(self, x):
        if self.place == "data":
            self.temperature.data.mul_(0.8)
        else:
            self.temperature = self.temperature * 0.8
        return x / float(self.temperature)


class Router(nn.Module):
    """It counts where its rows go. With `feedback`, that count steers later rows."""

    def __init__(self, feedback=False):
        super().__init__()
        self.register_buffer("counts", torch.zeros(WIDTH))
        self.feedback = feedback

    def forward(self, x):
        result = x - 0.1 * self.counts if self.feedback else x
        self.counts += torch.bincount(x.argmax(1), minlength=WIDTH)
        return result


class Mixing(nn.Module):
    """It has a constant that cannot be written to in place."""

    def __init__(self, sparse):
        super().__init__()
        matrix = torch.randn(WIDTH, WIDTH).relu().to_sparse() if sparse else torch.randn(WIDTH).expand(WIDTH, WIDTH)
        self.register_buffer("matrix", matrix)

    def forward(self, x):
        return x + (self.matrix @ x.T).T / 4


class Checkpointed(nn.Linear):
    def __init__(self, reentrant):
        super().__init__(WIDTH, WIDTH)
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant) if x.requires_grad else super().forward(x)


class FunctionalNorm(nn.Module):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def hooked(post):
    layer = linear()
    if post:
        layer.weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad / p.grad.norm().add(0.1)))
    else:
        layer.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return layer


LAYERS = {
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(linear()),
    "spectral norm by a hook": lambda: nn.utils.spectral_norm(linear()),
    "annealed buffer": lambda: Annealed("buffer"),
    "annealed data": lambda: Annealed("data"),
    "annealed attribute": lambda: Annealed("attribute"),
    "counter": Router,
    "counter with feedback": lambda: Router(feedback=True),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "cumulative batch norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None, affine=False),
    "functional batch norm": FunctionalNorm,
    "clamping hook": lambda: hooked(post=False),
    "post-accumulate hook": lambda: hooked(post=True),
    "shared layer": lambda: nn.Sequential(layer := linear(), nn.Tanh(), layer),
    "sparse buffer": lambda: Mixing(sparse=True),
    "expanded buffer": lambda: Mixing(sparse=False),
    "checkpoint": lambda: Checkpointed(reentrant=False),
    "reentrant checkpoint": lambda: Checkpointed(reentrant=True),
}
HABITS = [*LAYERS, "frequency scaling", "outside in a pass", "outside in the loss", "list", "tuple", "column", "scalar"]

# A refusal counts only if it has these words, and the case has that habit.
REFUSALS = {
    "counter with feedback": "Each pass changes",
    "batch norm": "BatchNorm in training mode",
    "cumulative batch norm": "BatchNorm in training mode",
    "functional batch norm": "BatchNorm in training mode",
    "frequency scaling": "scale_grad_by_freq",
    "outside in a pass": "is not in the model",
    "list": "make it a tuple",
}


class Case:
    def __init__(self, seed, habits, kind):
        torch.manual_seed(seed)
        self.habits, self.kind = habits, kind
        embed = nn.Embedding(5, WIDTH, scale_grad_by_freq="frequency scaling" in habits)
        layers = [layer for name in habits if name in LAYERS for layer in (linear(), LAYERS[name](), nn.Tanh())]
        self.model = nn.ModuleDict({"embed": embed, "body": nn.Sequential(*layers), "head": nn.Linear(WIDTH, CLASSES)})
        self.model.double()
        self.outside = nn.Parameter(torch.tensor([1.3], dtype=torch.float64))

    def collate(self, rows):
        batch = default_collate(rows)
        constants = {"list": [1.0, 2, 3, 4, 5, 6], "tuple": (1.0, 2, 3, 4, 5, 6), "scalar": torch.tensor(0.5)}
        batch |= {name: value for name, value in constants.items() if name in self.habits}
        return batch | ({"column": batch["weight"].tolist()} if "column" in self.habits else {})

    def encode(self, model, batch):
        logits = model["head"](model["body"](model["embed"](batch["ids"]).mean(1) + batch["x"]))
        for name in batch.keys() & {"list", "tuple"}:
            logits = logits * (sum(batch[name]) + batch[name][0]) / 20
        if "column" in batch:
            logits = logits * torch.tensor(batch["column"], dtype=torch.float64)[:, None]
        return logits * batch.get("scalar", 1) * (self.outside if "outside in a pass" in self.habits else 1)

    def total(self, model, batch):
        return F.cross_entropy(self.encode(model, batch), batch["label"], reduction="sum")

    def count(self, batch):
        return (batch["label"] != -100).sum()

    def contrast(self, model, batch):
        scores = batch["a"] @ batch["b"].T * (self.outside if "outside in the loss" in self.habits else 1)
        return F.cross_entropy(scores, torch.arange(len(scores)))

    def sums(self, model, batch):
        return {"rows": len(batch["x"]), "chances": self.encode(model, batch).softmax(1).sum(0)}

    def imbalance(self, model, sums):
        return (sums["chances"] / sums["rows"] * (self.outside if "outside in the loss" in self.habits else 1)).norm()

    def objective(self):
        if self.kind == "coupled":
            return wb.Coupled(dict.fromkeys("ab", self.encode), self.contrast)
        if self.kind == "summed":
            return wb.Summed(self.sums, self.imbalance, lambda sums: sums["rows"])
        return wb.Mean(self.total, self.count)

    def plain(self, streams):
        a, b = map(self.collate, streams)
        if self.kind == "coupled":
            return self.contrast(self.model, {"a": self.encode(self.model, a), "b": self.encode(self.model, b)})
        if self.kind == "summed":
            return self.imbalance(self.model, self.sums(self.model, a))
        return self.total(self.model, a) / self.count(a)

    def gradients(self):
        return toys.gradients(self.model) | {"outside": self.outside.grad}

    def update(self):
        for parameter in [*self.model.parameters(), self.outside]:
            if parameter.grad is not None:
                parameter.data -= parameter.grad / (2 + parameter.grad.norm())
            parameter.grad = None


def _rows(generator, count):
    return [
        {
            "ids": torch.tensor([generator.randrange(5) for _ in range(3)]),
            "x": torch.tensor([generator.gauss(0, 1) for _ in range(WIDTH)], dtype=torch.float64),
            "weight": generator.random() + 0.5,
            "label": generator.choice([generator.randrange(CLASSES), -100]) if row else 0,
        }
        for row in range(count)
    ]


def _share(generator, case, rows):
    mine, form, size = toys.my_share(generator, rows), generator.randrange(4), generator.randint(1, 4)
    if form == 0:
        return next(wb.windows([case.collate(mine[at : at + size]) for at in range(0, len(mine), size)], 99), [])
    return case.collate(mine) if form == 1 and mine else wb.Rows(mine, case.collate)


def random_habits(generator):
    habits = generator.sample([name for name in HABITS if name not in REFUSALS], generator.randint(1, 4))
    habits += generator.sample(list(REFUSALS), generator.choice([0, 1]))
    return generator.sample(habits, len(habits))


def outcome(seed, habits=None, kind=None, limits=None):
    """Three steps beside a plain twin. It returns "exact" or the habit that was refused, and fails otherwise."""
    generator = random.Random(seed)
    habits = habits or random_habits(generator)
    kind = kind or generator.choice(["mean", "summed", "coupled"])
    limits = generator.choice([{}, toys.any_limits(generator)]) if limits is None else limits
    case, twin = Case(seed, habits, kind), Case(seed, habits, kind)
    step = wb.Step(case.model, case.objective(), **limits)
    for _ in range(3):
        size = generator.choice([CLASSES, generator.randint(3, 12)])
        streams = _rows(generator, size), _rows(generator, size)
        a, b = (_share(generator, case, rows) for rows in streams)
        try:
            result = step.backward({"a": a, "b": b} if kind == "coupled" else a)
        except (ValueError, RuntimeError) as error:
            if not (causes := [name for name in habits if REFUSALS.get(name, "\0") in str(error)]):
                raise
            assert all(parameter.grad is None for parameter in case.model.parameters())
            return causes[0]
        (loss := twin.plain(streams)).backward()
        assert math.isclose(result.loss, loss.item(), rel_tol=1e-9, abs_tol=1e-12)
        toys.assert_same(case.gradients(), twin.gradients(), 1e-7)
        for ours, theirs in zip(case.model.modules(), twin.model.modules(), strict=True):
            if isinstance(ours, nn.BatchNorm1d):
                torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
            elif isinstance(ours, Router) and toys.place()[1] == 1:
                assert ours.counts.tolist() == theirs.counts.tolist()
        case.update()
        twin.update()
    return "exact"


def outcomes(seeds):
    found = Counter()
    for seed in seeds:
        try:
            found[outcome(seed)] += 1
        except Exception as error:
            error.add_note(f"Seed {seed}: {random_habits(random.Random(seed))}")
            raise
    return found
