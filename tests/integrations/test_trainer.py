"""The Trainer drop-in against one plain pass: stock heads, custom losses, loaders and settings."""

import copy

import language_models
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import toys
import transformers
from integrations import heads, kit

import wholebatch as wb
from wholebatch.integrations.transformers import Trainer, WholeBatchMixin, _verify
from wholebatch.swaps import swapped


def trainer(model, rows, kind=Trainer, arguments=None, **options):
    settings = {"data_collator": heads.collate, "train_dataset": rows, "eval_dataset": rows}
    return kind(model, kit.arguments(**arguments or {}), **settings | options)


def stock_heads():
    for name, (build, target) in heads.HEADS.items():
        rows = heads.rows(target)
        made = trainer(build(), rows, arguments={"num_train_epochs": 1})
        try:
            kit.assert_trains_exactly(made, rows, heads.loss)
            assert made.evaluate()["eval_loss"] == pytest.approx(heads.loss(made.model, rows).item(), rel=1e-5)
        except Exception as error:
            raise AssertionError(name) from error


@kit.WORLDS
def test_stock_heads_are_exact_and_report_true_means(world):
    kit.run(world, stock_heads)


def overriding(loss):
    class Custom(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            assert self.accelerator.gather(torch.ones(len(labels))).all()  # Metrics are often gathered here.
            outputs = model(**inputs)
            return (loss(outputs.logits, labels), outputs) if return_outputs else loss(outputs.logits, labels)

    return Custom


def per_token(logits, labels):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.1)


def per_row(logits, labels):
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return (losses.sum(1) / (labels[:, 1:] != -100).sum(1)).mean()


def on_logits(loss):
    def whole(model, rows):
        batch = heads.collate(rows)
        labels = batch.pop("labels")
        return loss(model(**batch).logits, labels)

    return whole


def custom_losses():
    # The first global batch has rows alike, on which every denominator would do.
    rows = [{"input_ids": [5 + row] * 6, "labels": [9 + row] * 6} for row in range(12)] + heads.rows("words")
    for loss in (per_token, per_row):
        made = trainer(heads.llama(), rows, overriding(loss), {"num_train_epochs": 1})
        kit.assert_trains_exactly(made, rows, on_logits(loss))
        assert made.evaluate()["eval_loss"] == pytest.approx(on_logits(loss)(made.model, rows).item(), rel=1e-5)

    def summed(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].transpose(1, 2)
        return F.cross_entropy(logits, labels[:, 1:], label_smoothing=0.1, reduction="sum") / num_items_in_batch

    rows = heads.rows("words")
    kit.assert_trains_exactly(trainer(heads.llama(), rows, compute_loss_func=summed), rows, on_logits(per_token))
    smoothed = trainer(heads.llama(), rows, arguments={"label_smoothing_factor": 0.1})
    kit.assert_trains_exactly(smoothed, rows, on_logits(per_token))


@kit.WORLDS
def test_the_denominator_of_a_custom_loss_is_verified(world):
    kit.run(world, custom_losses)


def other_models():
    class AnyKeyword(toys.Tagger):
        def forward(self, input_ids, labels, **kwargs):
            logits = super().forward({"input_ids": input_ids})
            return {"loss": F.cross_entropy(logits.transpose(1, 2), labels)}

    once = {"num_train_epochs": 1}
    kit.assert_trains_exactly(trainer(AnyKeyword(), kit.tagged(), arguments=once), kit.tagged(), own_loss)

    rows = heads.rows("words")
    prompted = peft.get_peft_model(heads.llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    kit.assert_trains_exactly(trainer(prompted.double(), rows, arguments=once), rows, own_loss)

    assigned = heads.llama()
    assigned.loss_function = lambda logits, labels, **kwargs: per_row(logits, labels)
    alike = [{"input_ids": [5 + row] * 6, "labels": [9 + row] * 6} for row in range(12)] + rows
    kit.assert_trains_exactly(trainer(assigned, alike, arguments=once), alike, own_loss)

    class Generating(WholeBatchMixin, transformers.Seq2SeqTrainer):
        pass

    rows = heads.rows("text")
    made = Generating(heads.t5(), kit.arguments(transformers.Seq2SeqTrainingArguments, **once), heads.collate, rows)
    kit.assert_trains_exactly(made, rows, own_loss)


def own_loss(model, rows):
    return model(**heads.collate(rows))["loss"]


def test_models_with_losses_of_their_own_and_the_mixin_on_another_trainer():
    kit.run(2, other_models)


def unknown_losses():
    weights = torch.tensor([1.0, 1.0, 5.0], dtype=torch.float64)
    losses = [
        lambda logits, labels: F.cross_entropy(logits, labels, weights),
        lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum"),
        lambda logits, labels: F.cross_entropy(logits @ logits.T, torch.arange(len(logits))),
    ]
    rows = [row | {"labels": 0} for row in heads.rows("class")]  # The weights do not show on these.
    for loss in losses:
        made = trainer(heads.classifier(), rows, overriding(loss), {"per_device_train_batch_size": 1})
        kit.assert_refuses(made, "objective=")
    with pytest.raises(ValueError, match="objective="):
        made.evaluate()


@kit.WORLDS
def test_a_loss_that_is_not_a_mean_asks_for_an_objective(world):
    kit.run(world, unknown_losses)


def hidden_dependence():
    """Each loss is a mean at the starting weights, in evaluation mode, within rounding, or on the classes tried."""

    def baseline(trainer, model, inputs):
        with torch.no_grad():
            before = trainer.reference(**inputs).logits
        moved = model(**inputs).logits - before
        return (moved - moved.mean(0).detach()).square().mean() + moved.mean()

    def in_training(trainer, model, inputs):
        output = model(**inputs)
        return output.loss + (output.logits.mean(0).square().sum() if model.training else 0)

    def weighted(trainer, model, inputs):
        weights = torch.ones(64, dtype=torch.float64).index_fill(0, torch.tensor(1), 5)
        return F.cross_entropy(model(**inputs).logits.transpose(1, 2), inputs["labels"], weights)

    def adapted():
        return peft.get_peft_model(heads.classifier(), peft.LoraConfig(target_modules=["query", "value"]))

    def experts():
        options = {"experts_implementation": "eager", "router_aux_loss_coef": 1e-6}
        return heads.build("mixtral", transformers.AutoModelForCausalLM, **options)

    for build, target, loss in [
        (heads.classifier, "class", baseline),
        (adapted, "class", baseline),
        (heads.classifier, "class", in_training),
        (heads.llama, "words", weighted),
        (experts, "words", lambda trainer, model, inputs: model(**inputs).loss),
    ]:
        kind = type("Own", (Trainer,), {"compute_loss": lambda *call, loss=loss, **_: loss(*call)})
        made = trainer(build(), heads.rows(target), kind)
        made.reference, before = build(), copy.deepcopy(made.model.state_dict())
        kit.assert_refuses(made, "changes its gradient|class weights")
        torch.testing.assert_close(made.model.state_dict(), before, rtol=0, atol=0)


def test_verification_finds_what_does_not_show_at_the_start():
    kit.run(1, hidden_dependence)


def written_for_accumulation():
    class Dividing(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss / self.args.gradient_accumulation_steps

    rows = heads.rows("class")
    kit.assert_trains_exactly(trainer(heads.classifier(), rows, Dividing, {"num_train_epochs": 1}), rows, heads.loss)


def test_a_loss_that_divides_by_the_accumulation_steps_itself():
    kit.run(1, written_for_accumulation)


def coupled():
    def collate(rows):
        return {side: toys.collate([row[side] for row in rows]) for side in ("query", "doc")}

    def loss(model, batch):
        scores = model.scale.exp() * batch["query"] @ batch["doc"].T
        targets = torch.arange(len(scores))
        return {"loss": F.cross_entropy(scores, targets), "accuracy": (scores.argmax(1) == targets).double().mean()}

    def whole(model, rows):
        return loss(model, {side: model(side, batch) for side, batch in collate(rows).items()})["loss"]

    texts = kit.tagged(2 * kit.ROWS)
    rows = [{"query": query, "doc": doc} for query, doc in zip(texts[::2], texts[1::2], strict=True)]
    objective = wb.Coupled(toys.matching().encoders, loss, weights={"accuracy": 0})
    made = trainer(toys.Towers(), rows, objective=objective, data_collator=collate, micro_rows=1)
    kit.assert_trains_exactly(made, rows, whole, 1e-6)
    assert all(0 <= entry["accuracy"] <= 1 for entry in made.state.log_history if "loss" in entry)
    batches = kit.global_batches(rows, 2 * toys.place()[1])
    expected = sum(whole(made.model, batch).item() * len(batch) for batch in batches) / len(rows)
    assert made.evaluate()["eval_loss"] == pytest.approx(expected)

    options = {"objective": wb.losses.info_nce(toys.Tagger.pooled), "data_collator": collate}
    made = trainer(toys.Tagger(), rows, compute_metrics=len, **options)
    kit.assert_refuses(made, "Override prediction_step")
    with pytest.raises(ValueError, match="Override prediction_step"):
        made.evaluate()


@kit.WORLDS
def test_all_accumulated_batches_of_all_processes_are_negatives(world):
    kit.run(world, coupled)


def loaders():
    rank, world = toys.place()
    rows = heads.rows("words")
    batches = kit.global_batches(rows, 6 * world, epochs=2)
    for config in ({}, {"dispatch_batches": False}):
        arguments = {"max_steps": len(batches), "accelerator_config": config, "include_num_input_tokens_seen": "all"}
        made = trainer(heads.llama(), kit.Stream(rows), arguments=arguments)
        twin, states, _ = kit.train(made)
        kit.assert_exact(twin, states, batches, heads.loss)
        assert made.evaluate()["eval_loss"] == pytest.approx(heads.loss(made.model, rows).item(), rel=1e-5)

    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader([rows[:15], rows[15:]][rank], 2, collate_fn=heads.collate)

    arguments = {"num_train_epochs": 1, "include_num_input_tokens_seen": "non_padding"}
    made = trainer(heads.llama(), rows, OwnLoader, arguments)
    twin, states, _ = kit.train(made)
    kit.assert_exact(twin, states, [rows[:6] + rows[15:] * (world - 1), rows[6:12], rows[12:15]], heads.loss)
    assert made.state.num_input_tokens_seen == sum(len(row["input_ids"]) for row in rows[: 15 if world == 1 else None])


@kit.WORLDS
def test_unsized_and_uneven_loaders_give_each_row_once(world):
    kit.run(world, loaders)


def predictions():
    rows = heads.rows("class")
    made = trainer(heads.classifier(), rows, compute_metrics=lambda found: {"rows": len(found.predictions)})
    expected = pytest.approx(heads.loss(made.model, rows).item(), rel=1e-6)
    metrics = made.evaluate()
    assert (metrics["eval_loss"], metrics["eval_rows"]) == (expected, len(rows))
    assert made.predict(rows).metrics["test_loss"] == expected
    unlabelled = made.predict([{"input_ids": row["input_ids"]} for row in rows])
    assert "test_loss" not in unlabelled.metrics and len(unlabelled.predictions) == len(rows)
    kit.assert_trains_exactly(made, rows, heads.loss)

    class Predicting(Trainer):
        def prediction_step(self, *args, **kwargs):
            return super().prediction_step(*args, **kwargs)

    rows = heads.rows("tags")
    made = trainer(heads.HEADS["tokens"][0](), rows, Predicting)
    metrics = made.evaluate()
    assert metrics["eval_loss"] == pytest.approx(heads.loss(made.model, rows).item())
    assert metrics["eval_loss_by_batch"] != pytest.approx(metrics["eval_loss"])


@kit.WORLDS
def test_metrics_and_predictions_keep_working(world):
    kit.run(world, predictions)


def resumed(folder):
    def run(**options):
        arguments = {"output_dir": folder, "save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 2}
        arguments |= {"train_sampling_strategy": "random", "optim": "adamw_torch", "lr_scheduler_type": "linear"}
        made = trainer(heads.classifier(hidden_dropout_prob=0.1), heads.rows("class"), arguments=arguments)
        made.train(**options)
        dist.barrier()
        return kit.state(made.model)[0], made.state.global_step

    unbroken, steps = run()
    again, _ = run(resume_from_checkpoint=f"{folder}/checkpoint-{steps - 2}")
    torch.testing.assert_close(again, unbroken, rtol=1e-9, atol=1e-12)


@kit.WORLDS
def test_a_run_resumed_in_its_second_epoch_equals_an_unbroken_one(world, tmp_path):
    kit.run(world, resumed, str(tmp_path))


def mixed_precision():
    def cast(loss):
        def whole(model, rows):
            with torch.autocast("cpu", torch.bfloat16):
                return loss(model, rows)

        return whole

    renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
    arguments = {"bf16": True, f"{'activation' if renamed else 'gradient'}_checkpointing": True, "num_train_epochs": 1}
    rows = heads.rows("words")
    made = trainer(heads.llama().float(), rows, arguments=arguments)
    seen = set()
    made.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    kit.assert_trains_exactly(made, rows, cast(heads.loss), 5e-2)
    assert seen == {torch.bfloat16}
    made = trainer(heads.classifier().float(), heads.rows("class"), overriding(F.cross_entropy), arguments)
    kit.assert_trains_exactly(made, heads.rows("class"), cast(heads.loss), 1e-1)


def test_bf16_and_activation_checkpointing():
    kit.run(2, mixed_precision)


def without_targets():
    rows = [row | {"labels": [-100] * len(row["labels"])} for row in heads.rows("words", 4)]
    made = trainer(heads.llama(), rows, arguments={"optim": "adamw_torch", "weight_decay": 0.5})
    before = copy.deepcopy(made.model.state_dict())
    with language_models.notices() as said:
        made.train()
    torch.testing.assert_close(made.model.state_dict(), before, rtol=0, atol=0)
    assert any("no gradient" in message for message in said)


def test_a_step_without_targets_changes_nothing():
    kit.run(1, without_targets)


def on_the_host():
    """The meta device stands for an accelerator: nothing that was moved there can be read."""

    class Elsewhere(Trainer):
        def get_train_dataloader(self):
            loader = super().get_train_dataloader()
            loader.device = torch.device("meta")
            return loader

        def training_step(self, *args):
            if self.accelerator.sync_gradients:
                return super().training_step(*args)
            with swapped([(self.args, "_setup_devices", torch.device("meta"))]):
                assert self._prepare_input(torch.ones(1)).is_meta
                super().training_step(*args)
            return torch.zeros(())

    rows = heads.rows("number")
    made = trainer(heads.classifier(num_labels=1), rows, Elsewhere, {"num_train_epochs": 1})
    kit.assert_trains_exactly(made, rows, heads.loss)


def test_batches_stay_on_the_host_until_a_pass_needs_them():
    kit.run(1, on_the_host)


@pytest.mark.parametrize(
    "batches",
    [
        [[[5, 6, 5, 6]], [[6, 5, 6, 5, 5]], [[6, 6, 5, 5]]],  # Joining these would pad with -100.
        [[[5, -100, 5, 6]], [[6, 5, 6, 5, 5]]],
        [[2], [1], [2]],
    ],
)
def test_verifying_on_an_accelerator_makes_up_no_label(batches):
    batches = [{"labels": torch.tensor(labels)} for labels in batches]
    seen = {label for batch in batches for label in batch["labels"].flatten().tolist()}
    assert _verify._labels_seen(batches) == seen
    sample = _verify._sample(batches, seen)
    for probe in [sample, *_verify._contrived(sample, heads.classifier(num_labels=9), seen)]:
        assert len(probe["labels"]) >= 2 and set(probe["labels"].flatten().tolist()) <= seen


def test_the_mixin_refuses_to_be_bypassed_or_to_bypass():
    with pytest.raises(TypeError, match="before the trainer"):
        type("Late", (transformers.Trainer, WholeBatchMixin), {})
    own = type("Own", (transformers.Trainer,), {"training_step": lambda self: None})
    with pytest.raises(ValueError, match=r"Own\.training_step.*into compute_loss"):
        type("Mixed", (WholeBatchMixin, own), {})()

    def above():
        kind = type("Above", (Trainer,), {"training_step": transformers.Trainer.training_step})
        kit.assert_refuses(trainer(heads.classifier(), heads.rows("class"), kind), "must call super")

    kit.run(1, above)
