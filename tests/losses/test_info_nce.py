import math
import random

import pytest
import ranks
import torch
import torch.nn.functional as F
import toys
from torch import nn

import wholebatch as wb
from wholebatch.losses import tiles


def direction(model, sides, rows, options, scale, dim):
    """Each (anchor, positive) row picks among the distinct options, less the other positives of its anchor."""
    distinct = list({str(row["input_ids"]): row for row in options}.values())
    keys = [row["input_ids"] for row in distinct]
    anchors = F.normalize(model(sides[0], toys.collate([anchor for anchor, _ in rows]))[:, :dim], dim=1)
    scores = scale * anchors @ F.normalize(model(sides[1], toys.collate(distinct))[:, :dim], dim=1).T
    losses = []
    for (anchor, positive), row in zip(rows, scores, strict=True):
        paired = [other["input_ids"] for same, other in rows if same["input_ids"] == anchor["input_ids"]]
        allowed = torch.tensor([key == positive["input_ids"] or key not in paired for key in keys])
        losses.append(row[allowed].logsumexp(0) - row[keys.index(positive["input_ids"])])
    return torch.stack(losses).mean()


def random_batches():
    for seed in range(32):
        generator, model = random.Random(seed), toys.Towers()
        tiles.TILE_ELEMENTS["cpu"] = generator.choice([1, 20, 1000])
        learned, symmetric, dims = generator.random() < 0.5, generator.random() < 0.5, generator.choice([None, [3, 2]])
        texts = toys.examples(generator, 9)
        rows = [(generator.choice(texts[:5]), generator.choice(texts)) for _ in range(generator.randint(4, 8))]
        negatives = generator.choices(texts, k=generator.choice([0, 1, 5]))

        def plain(model, rows=rows, negatives=negatives, learned=learned, symmetric=symmetric, dims=dims):
            total, scale = 0, model.scale.exp() if learned else 3.0
            for dim in dims or [None]:
                loss = direction(model, ("query", "doc"), rows, [p for _, p in rows] + negatives, scale, dim)
                back = direction(model, ("doc", "query"), [row[::-1] for row in rows], [q for q, _ in rows], scale, dim)
                total = total + ((loss + back) / 2 if symmetric else loss)
            return total

        objective = wb.losses.info_nce(
            *toys.matching().encoders.values(),
            scale=(lambda model: model.scale.exp()) if learned else 3.0,
            symmetric=symmetric,
            dims=dims,
        )
        step = wb.Step(model, objective, **toys.any_limits(generator))
        streams = {"query": [q for q, _ in rows], "positive": [p for _, p in rows], "negative": negatives}
        batch = {
            name: toys.any_form(generator, toys.my_share(generator, some), tokens) for name, some in streams.items()
        }
        loss, expected = toys.reference(model, plain)
        assert step.evaluate(batch).loss == pytest.approx(loss, rel=1e-10)
        assert step.backward(batch).loss == pytest.approx(loss, rel=1e-10)
        toys.assert_same(toys.gradients(model), expected)


def tokens(rows):
    return {key: value for key, value in toys.collate(rows).items() if key != "labels"}


@pytest.mark.parametrize("world", [1, 2, 3])
def test_gradients_equal_the_naive_loss_with_repeated_texts_and_ragged_negatives(world):
    assert ranks.run(world, random_batches) == [None] * world


def batches_with_related_texts():
    for seed in range(24):
        generator, symmetric = random.Random(seed), seed % 2 == 1
        tiles.TILE_ELEMENTS["cpu"] = generator.choice([1, 20, 1000])
        torch.manual_seed(seed)
        model, texts = nn.Linear(5, 3).double(), torch.randn(12, 5, dtype=torch.float64)
        rows, negatives = torch.randint(8, (7, 2)), torch.randint(10, (generator.choice([0, 4]),))
        related = torch.randint(12, (generator.choice([0, 5, 60]), 2))

        def plain(model, texts=texts, rows=rows, negatives=negatives, related=related, symmetric=symmetric):
            vectors, known = F.normalize(model(texts), dim=1), torch.zeros(12, 12, dtype=torch.bool)
            known[*torch.cat([rows, related]).T] = True

            def picks(anchors, targets, options, known):
                hidden = (known[anchors] | ~torch.isin(torch.arange(12), options)) & (F.one_hot(targets, 12) == 0)
                return F.cross_entropy((3 * vectors[anchors] @ vectors.T).masked_fill(hidden, -math.inf), targets)

            loss = picks(*rows.T, torch.cat([rows[:, 1], negatives]), known)
            return (loss + picks(*rows.T.flip(0), rows[:, 0], known.T)) / 2 if symmetric else loss

        mine = torch.tensor(toys.my_share(generator, rows.tolist()), dtype=torch.long).view(-1, 2)
        ids = {"query": mine[:, 0], "positive": mine[:, 1], "negative": negatives[toys.place()[0] :: toys.place()[1]]}
        batch = {name: texts[x] for name, x in ids.items()} | {f"{name}_id": -7 * x for name, x in ids.items()}
        objective = wb.losses.info_nce(lambda model, x: model(x), scale=3.0, symmetric=symmetric, related=-7 * related)
        loss, expected = toys.reference(model, plain)
        assert wb.Step(model, objective, micro_rows=2).backward(batch).loss == pytest.approx(loss, rel=1e-10)
        toys.assert_same(toys.gradients(model), expected)


@pytest.mark.parametrize("world", [1, 2])
def test_gradients_with_related_texts_equal_those_under_a_dense_mask(world):
    assert ranks.run(world, batches_with_related_texts) == [None] * world


def test_related_texts_need_ids():
    objective = wb.losses.info_nce(lambda model, x: x, related=torch.tensor([[0, 1]]))
    with pytest.raises(ValueError, match="needs the streams `query_id` and `positive_id`"):
        wb.Step(nn.Linear(1, 1), objective).evaluate({"query": torch.eye(2), "positive": torch.eye(2)})


def loss_of(shares):
    step = wb.Step(nn.Linear(1, 1), wb.losses.info_nce(lambda model, x: x * model.weight.exp()))
    return step.backward(shares[toys.place()[0]]).loss


def test_worked_values_on_two_ranks():
    axes, ones, ids = torch.eye(4), torch.ones(4, 2), torch.tensor
    triplets = [
        {"query": axes[i : i + 1], "positive": axes[i : i + 1], "negative": axes[i + 2 : i + 3]} for i in (0, 1)
    ]
    assert ranks.run(2, loss_of, triplets) == pytest.approx([0, 0], abs=1e-7)
    shared = [{"query": axes[i : i + 1], "positive": axes[:1], "positive_id": ids([7])} for i in (0, 1)]
    assert ranks.run(2, loss_of, shared) == [0, 0]
    ragged = [{"query": ones[:2], "positive": ones[:2], "negative": ones}, {"query": ones[:1], "positive": ones[:1]}]
    assert ranks.run(2, loss_of, ragged) == pytest.approx([math.log(7)] * 2)


def test_documents_that_positives_name_by_id():
    axes, ids = torch.eye(3), torch.tensor
    batch = {"query": axes[[2, 0, 2]], "document": axes, "document_id": ids([5, 4, 9]), "positive_id": ids([9, 5, 9])}
    assert loss_of([batch]) == pytest.approx(0, abs=1e-7)
    with pytest.raises(ValueError, match="not in document_id"):
        loss_of([batch | {"positive_id": ids([9, 5, 6])}])
    with pytest.raises(ValueError, match="one positive for each query"):
        loss_of([{"query": axes, "positive": axes[:2]}])


class Positional(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.widths = nn.Embedding(9, 4).double(), nn.Embedding(9, 4).double(), []

    def forward(self, micro, pooling):
        self.widths.append(micro["input_ids"].shape[1])
        states = self.words(micro["input_ids"]) * self.places.weight[: micro["input_ids"].shape[1]]
        return (
            states.cumsum(1)[:, -1] if pooling == "last pad" else (states * micro["attention_mask"][..., None]).sum(1)
        )


@pytest.mark.parametrize(("pooling", "widths"), [("masked", [5, 4, 2, 1]), ("last pad", [5] * 4)])
@pytest.mark.filterwarnings("ignore:.*not trimmed")
def test_only_padding_that_cannot_matter_is_trimmed(pooling, widths):
    mask = torch.tensor([[1, 1, 0, 0, 0], [0, 0, 1, 1, 0], [1, 0, 0, 0, 0], [1, 1, 1, 1, 1]])
    ids = torch.arange(40).view(2, 4, 5) % 9
    batch = {name: {"input_ids": x, "attention_mask": mask} for name, x in zip(("query", "positive"), ids, strict=True)}

    def plain(model):
        query, positive = (F.normalize(model(x, pooling), dim=1) for x in batch.values())
        return F.cross_entropy(20 * query @ positive.T, torch.arange(4))

    model = Positional()
    _, expected = toys.reference(model, plain)
    wb.Step(model, wb.losses.info_nce(lambda model, x: model(x, pooling)), micro_rows=1).backward(batch)
    toys.assert_same(toys.gradients(model), expected)
    assert model.widths[-4:] == widths
