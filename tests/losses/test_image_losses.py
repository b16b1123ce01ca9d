import math
import random
from functools import partial

import pytest
import ranks
import tiny_towers
import torch
import toys
from torch import nn

import wholebatch as wb
from wholebatch.losses import tiles

LOSSES = {
    "pairwise": wb.losses.preference,
    "in-batch": partial(wb.losses.preference, in_batch_negatives=True),
    "clip": wb.losses.clip,
    "siglip": wb.losses.siglip,
}
CASES = [(kind, loss) for kind in ("clip", "siglip") for loss in ("pairwise", "in-batch", kind)]


def make_rows(generator, count, sides):
    """Each row's caption and images are among a few, which their ids name."""
    captions = [[2, *generator.choices(range(4, 40), k=generator.randint(1, 6)), 3] for _ in range(4)]
    pixels = torch.randn(6, 3, 8, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    rows = []
    for _ in range(count):
        ids = [generator.randrange(4), *generator.sample(range(6), sides)]
        label = generator.choice([0, 1, 0.5, 0.25])
        row = {"ids": ids, "tokens": captions[ids[0]], "pixels": pixels[ids[1:]], "label": [label, 1 - label]}
        rows.append(row | {"weight": 1 / generator.randint(1, 4)})
    return rows


def text(captions):
    ids = torch.tensor([tokens + [0] * (12 - len(tokens)) for tokens in captions], dtype=torch.long).view(-1, 12)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def pictures(images):
    return {"pixel_values": torch.stack(images) if images else torch.zeros(0, 3, 8, 8)}


def judgements(rows):
    label, weight = (torch.tensor([row[key] for row in rows], dtype=torch.float64) for key in ("label", "weight"))
    return {"label": label.view(-1, 2), "weight": weight}


def plain_form(rows, sides):
    names = ["image_0", "image_1"] if sides == 2 else ["image"]
    images = {name: pictures([row["pixels"][side] for row in rows]) for side, name in enumerate(names)}
    return {"caption": text([row["tokens"] for row in rows]), **images, **judgements(rows)}


def shared_form(rows, sides):
    captions = {row["ids"][0]: row["tokens"] for row in rows}
    images = {name: image for row in rows for name, image in zip(row["ids"][1:], row["pixels"], strict=True)}
    ids = {"caption_id": list(captions), "image_id": list(images), "row_ids": [row["ids"] for row in rows]}
    batch = {name: torch.tensor(value, dtype=torch.long) for name, value in ids.items()} | judgements(rows)
    return batch | {"caption": text(list(captions.values())), "image": pictures(list(images.values()))}


def plain_loss(rows, loss, sides, model):
    inputs = text([row["tokens"] for row in rows])
    inputs |= pictures([row["pixels"][side] for side in range(sides) for row in rows])
    if sides == 1:
        return model(**inputs, return_loss=True).loss
    scores = tiny_towers.scores(model, inputs)
    return tiny_towers.preference_loss(scores, **judgements(rows), in_batch_negatives=loss == "in-batch")


def exact_on_every_cut():
    generator = random.Random(0)
    for kind, loss in CASES:
        model, sides = tiny_towers.model(kind).double(), 1 if loss == kind else 2
        for trial in range(6):
            tiles.TILE_ELEMENTS["cpu"] = [20, 1 << 22][trial % 2]
            model.vision_model.requires_grad_(trial != 4)
            model.text_model.requires_grad_(trial != 5)
            rows = make_rows(generator, generator.randint(2, 9), sides)
            value, expected = toys.reference(model, partial(plain_loss, rows, loss, sides))
            mine = toys.my_share(generator, rows)
            if trial % 3 == 0:
                batch = wb.Rows(mine, partial(shared_form, sides=sides), length=lambda _: 12)
            else:
                batch = toys.any_form(generator, mine, partial(plain_form, sides=sides))
            model.zero_grad()
            limits = {"micro_rows": generator.randint(1, 4)} | generator.choice([{}, {"memory": 1}])
            result = wb.Step(model, LOSSES[loss](), **limits).backward(batch)
            assert result.loss == pytest.approx(value, rel=1e-10), (kind, loss, trial)
            toys.assert_same(toys.gradients(model), expected)
            assert expected["logit_scale"].abs() > 1e-4


@pytest.mark.filterwarnings("ignore::wholebatch.Notice")
@pytest.mark.parametrize("world", [1, 2])
def test_every_gradient_is_that_of_one_plain_pass(world):
    ranks.run(world, exact_on_every_cut)


def exact_with_known_matches():
    for seed in range(12):
        torch.manual_seed(seed)
        kind, tiles.TILE_ELEMENTS["cpu"] = ["clip", "siglip"][seed % 2], [1, 20, 1000][seed % 3]
        model, inputs = nn.Linear(5, 3).double(), torch.randn(2, 7, 5, dtype=torch.float64)
        ids, related = torch.randint(6 if seed < 8 else 30, (7, 2)), torch.randint(8, (seed, 2))
        pairs = [*ids.tolist(), *related.tolist()]
        known = torch.tensor([[[text, image] in pairs for image in ids[:, 1].tolist()] for text in ids[:, 0].tolist()])

        def plain(model, inputs=inputs, kind=kind, known=known):
            captions, images = nn.functional.normalize(model(inputs), dim=2)
            return tiny_towers.matching_loss(3 * captions @ images.T, kind, known)

        value, expected = toys.reference(model, plain)
        options = {"scale": 3.0, "related": related} | ({"bias": 0.0} if kind == "siglip" else {})
        objective = LOSSES[kind](lambda model, x: model(x), lambda model, x: model(x), **options)
        mine = toys.my_share(random.Random(seed), list(range(7)))
        batch = {"caption": inputs[0, mine], "image": inputs[1, mine], "pair_ids": ids[mine]}
        assert wb.Step(model, objective, micro_rows=2).backward(batch).loss == pytest.approx(value, rel=1e-10)
        toys.assert_same(toys.gradients(model), expected)


@pytest.mark.parametrize("world", [1, 2])
def test_gradients_with_known_matches_equal_those_under_a_dense_mask(world):
    ranks.run(world, exact_with_known_matches)


@pytest.mark.parametrize("loss", ["pairwise", "in-batch"])
@pytest.mark.filterwarnings("ignore::wholebatch.Notice")
@pytest.mark.parametrize(("kind", "trimmed"), [("clip", True), ("siglip", False)])
def test_only_clips_captions_are_trimmed(kind, trimmed, loss):
    model, widths = tiny_towers.model(kind).double(), []
    batch, step = plain_form(make_rows(random.Random(0), 4, 2), 2), wb.Step(model, LOSSES[loss]())
    model.text_model.embeddings.register_forward_hook(lambda _, __, output: widths.append(output.shape[1]))
    assert step.check(batch).ok
    widths.clear()
    step.backward(batch)
    assert (max(widths) < 12) == trimmed


def test_without_in_batch_negatives_no_row_runs_twice():
    model, seen = tiny_towers.model("clip").double(), []
    model.vision_model.embeddings.register_forward_hook(lambda _, __, output: seen.append(len(output)))
    step = wb.Step(model, wb.losses.preference(), micro_rows=2, memory=1)
    step.backward(plain_form(make_rows(random.Random(0), 5, 2), 2))
    assert seen == [4, 4, 2]


def flat(loss, **options):
    return wb.Step(nn.Linear(2, 2), loss(*[lambda model, micro: model(micro)] * 2, **options), micro_rows=1)


def test_rows_are_weighted_over_the_whole_batch():
    same = torch.ones(3, 2)
    batch = {"caption": same, "image_0": same, "image_1": same, "label": torch.tensor([[1, 0], [0.5, 0.5], [0.5, 0.5]])}
    step = flat(wb.losses.preference, scale=10)
    assert step.evaluate(batch | {"weight": torch.tensor([1, 1 / 4, 1 / 4])}).loss == pytest.approx(0.462, abs=1e-3)
    assert step.evaluate(batch).loss == pytest.approx(math.log(2) / 3, abs=1e-6)


def test_scale_and_bias_may_be_numbers():
    batch = {"caption": torch.ones(4, 2), "image": torch.ones(4, 2)}
    assert flat(wb.losses.clip, scale=10).backward(batch).loss == pytest.approx(math.log(4))
    assert flat(wb.losses.siglip, scale=10, bias=-10).backward(batch).loss == pytest.approx(4 * math.log(2), rel=1e-5)
    with pytest.raises(TypeError, match="function of the model"):
        wb.losses.clip(scale=torch.ones(()))


ONES, IDS = torch.ones(2, 2), torch.tensor([5, 6])


@pytest.mark.parametrize(
    ("loss", "batch", "message"),
    [
        ("clip", {"image": torch.ones(3, 2)}, "equally many rows"),
        ("clip", {}, r"needs the streams \['caption', 'image'\]"),
        ("clip", {"image": ONES, "caption_id": IDS, "image_id": IDS, "row_ids": IDS + 1 + ONES.long()}, "not in"),
        ("pairwise", {"image_0": ONES, "image_1": ONES, "label": IDS}, r"label must have shape \[1, 2\]"),
        ("in-batch", {"image_0": ONES, "image_1": ONES}, r"needs the streams \['label'\]"),
    ],
)
def test_a_malformed_batch_is_explained(loss, batch, message):
    with pytest.raises(ValueError, match=message):
        flat(LOSSES[loss], scale=1).backward({"caption": ONES, **batch})
