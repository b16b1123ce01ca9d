"""The Trainer drop-in on batches that are not a mapping with one row for each example."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from integrations import heads, kit

import wholebatch as wb
from wholebatch.integrations.transformers import Trainer

ONCE = {"num_train_epochs": 1}
_LOADED = [transformers.LlavaForConditionalGeneration, transformers.CLIPVisionModel]


def paired():
    def collate(rows):
        return heads.collate([row[side] for side in ("chosen", "rejected") for row in rows])

    def total(model, batch):
        chosen, rejected = model(batch["input_ids"], batch["attention_mask"]).logits.chunk(2)
        return -F.logsigmoid(chosen - rejected).sum()

    texts = heads.rows("number", 2 * kit.ROWS)
    rows = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in zip(texts[::2], texts[1::2], strict=True)]
    options = {"objective": wb.Mean(total, lambda batch: len(batch["input_ids"]) / 2), "micro_rows": 2}
    made = Trainer(heads.classifier(num_labels=1), kit.arguments(**ONCE), collate, rows, rows, **options)
    with pytest.warns(wb.Notice, match="each runs in one pass"):
        kit.assert_trains_exactly(made, rows, lambda model, rows: total(model, collate(rows)) / len(rows))
    assert made.evaluate()["eval_loss"] == pytest.approx(total(made.model, collate(rows)).item() / len(rows))

    arguments = kit.arguments(accelerator_config={"split_batches": True, "dispatch_batches": True})
    kit.assert_refuses(Trainer(made.model, arguments, collate, rows, **options), "dispatch_batches=False")


def test_chosen_and_rejected_rows_stay_together():
    kit.run(2, paired)


def tuples():
    def collate(rows):
        batch = heads.collate(rows)
        return batch, batch.pop("labels")

    class Unpacking(Trainer):
        def compute_loss(self, model, inputs, **_):
            return F.cross_entropy(model(**inputs[0]).logits, inputs[1])

    rows = heads.rows("class")
    kit.assert_refuses(Unpacking(heads.classifier(), kit.arguments(), collate, rows), "only a mapping.*objective=")
    objective = wb.Mean(lambda model, x: len(x[1]) * F.cross_entropy(model(**x[0]).logits, x[1]), lambda x: len(x[1]))
    made = Trainer(heads.classifier(), kit.arguments(**ONCE), collate, rows, rows, objective=objective, micro_rows=1)
    kit.assert_trains_exactly(made, rows, heads.loss)
    assert made.evaluate()["eval_loss"] == pytest.approx(heads.loss(made.model, rows).item())


def test_features_and_labels_as_a_tuple_train_under_an_objective():
    kit.run(2, tuples)


def images():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=4, patch_size=4, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=65, initializer_range=0.2, **sizes),
        image_token_index=64,
        vision_feature_layer=-1,
    )
    model = transformers.LlavaForConditionalGeneration(config).double()
    rows = [
        {name: [64 if name == "input_ids" else -100] * count + row[name] for name in row}
        | {"pixel_values": torch.randn(count, 3, 4, 4).double()}
        for row, count in zip(heads.rows("words"), [1, 1, 1, 1, 2, 0, 1, 1, 3, 0, 0, 0], strict=False)
    ]

    def collate(rows):
        batch = heads.collate([{name: row[name] for name in ("input_ids", "labels")} for row in rows])
        return batch | {"pixel_values": torch.cat([row["pixel_values"] for row in rows])}

    arguments = kit.arguments(per_device_train_batch_size=4, gradient_accumulation_steps=2, **ONCE)
    made = Trainer(model, arguments, collate, rows, micro_rows=1)
    kit.assert_trains_exactly(made, rows, lambda model, rows: model(**collate(rows)).loss)


def test_images_stay_with_their_text_where_they_are_as_many_as_the_rows_by_chance():
    kit.run(1, images)
