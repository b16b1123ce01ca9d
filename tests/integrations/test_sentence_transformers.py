"""The sentence-transformers drop-ins, in its trainer, against its uncached losses on one plain pass."""

import copy
import random

import datasets
import pytest
import sentence_transformers as st
import tiny
import torch
import toys
import transformers
from integrations import kit
from sentence_transformers.sentence_transformer import losses

from wholebatch.integrations.sentence_transformers import (
    Cached,
    CachedGISTEmbedLoss,
    CachedMultipleNegativesRankingLoss,
    SentenceTransformerTrainer,
)

GATHER = {"gather_across_devices": True}
BOTH_WAYS = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction", "scale": 7.0}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tiny.model(tmp_path_factory.mktemp("bert"), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return st.SentenceTransformer(folder, device="cpu").double()


def table(texts, label=None, count=kit.ROWS):
    generator = random.Random(texts)
    rows = [{f"text{column}": tiny.text(generator) for column in range(texts)} for _ in range(count)]
    return [row | {"label": label(generator)} for row in rows] if label else rows


def inputs(model, rows):
    features = [model.preprocess([row[name] for row in rows]) for name in rows[0] if name != "label"]
    return features, torch.tensor([row["label"] for row in rows]) if "label" in rows[0] else None


def in_order(dataset, batch_size, drop_last, **kwargs):
    return st.DefaultBatchSampler(torch.utils.data.SequentialSampler(dataset), batch_size, drop_last)


def trainer(model, loss, data, kind=SentenceTransformerTrainer, **changes):
    settings = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 6, "batch_sampler": in_order}
    settings["num_train_epochs"] = 1
    arguments = kit.arguments(st.SentenceTransformerTrainingArguments, **settings | changes)
    data = datasets.Dataset.from_list(data) if isinstance(data, list) else data
    made = kind(model, arguments, train_dataset=data, loss=loss)
    made.pop_callback(st.base.model_card.BaseModelCardCallback)  # It would take longer than the training.
    return made


def cases(guide):
    """Our loss, the plain loss that it equals, and rows for them."""
    ranking, gist = losses.MultipleNegativesRankingLoss, losses.GISTEmbedLoss

    # GIST compares similarities with `>`, so for two equal texts rounding would decide, in the plain loss too.
    distinct = [
        {name: f"{text} w{row} w{name[-1]}" for name, text in texts.items()} for row, texts in enumerate(table(2))
    ]

    def nested(model, loss):
        return losses.MatryoshkaLoss(model, loss, [16, 4], [1, 0.5])

    return {
        "ranking": (lambda m: CachedMultipleNegativesRankingLoss(m, **GATHER), ranking, table(3)),
        "options": (
            lambda m: CachedMultipleNegativesRankingLoss(m, mini_batch_size=2, memory=1, **BOTH_WAYS | GATHER),
            lambda m: ranking(m, **BOTH_WAYS),
            table(2),
        ),
        "matryoshka outside": (
            lambda m: nested(m, CachedMultipleNegativesRankingLoss(m, mini_batch_num_tokens=20, **GATHER)),
            lambda m: nested(m, ranking(m)),
            table(2),
        ),
        "matryoshka inside": (
            lambda m: Cached(nested(m, ranking(m, **GATHER)), mini_batch_size=2),
            lambda m: nested(m, ranking(m)),
            table(3),
        ),
        "gist": (lambda m: CachedGISTEmbedLoss(m, guide, 0.1, 2, **GATHER), lambda m: gist(m, guide, 0.1), distinct),
        "wrapped gist": (
            lambda m: Cached(gist(m, guide, 0.1), mini_batch_size=2, **GATHER),
            lambda m: gist(m, guide, 0.1),
            distinct,
        ),
        "scores": (
            lambda m: Cached(losses.CoSENTLoss(m), mini_batch_size=2, **GATHER),
            losses.CoSENTLoss,
            table(2, random.Random.random),
        ),
        "triplets": (
            lambda m: Cached(losses.BatchAllTripletLoss(m), mini_batch_size=2, **GATHER),
            losses.BatchAllTripletLoss,
            table(1, lambda generator: generator.randrange(2)),
        ),
    }


def gathered(encoder):
    torch.manual_seed(0)
    guide = copy.deepcopy(encoder)
    for parameter in guide.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    for name, (ours, plain, rows) in cases(guide).items():
        model = copy.deepcopy(encoder)
        try:
            kit.assert_trains_exactly(
                trainer(model, ours(model), rows), rows, lambda m, rows, plain=plain: plain(m)(*inputs(m, rows)), 1e-6
            )
        except Exception as error:
            raise AssertionError(name) from error


@kit.WORLDS
def test_losses_equal_their_uncached_forms_on_the_whole_batch(world, encoder):
    kit.run(world, gathered, encoder)


def in_stock_trainer(encoder):
    rows = table(2, count=24)
    runs = []
    for kind in (losses.CachedMultipleNegativesRankingLoss, CachedMultipleNegativesRankingLoss):
        for gather in (False, True):
            model = copy.deepcopy(encoder)
            loss = kind(model, mini_batch_size=2, gather_across_devices=gather)
            changes = {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 3}
            made = trainer(model, loss, rows, st.SentenceTransformerTrainer, **changes)
            runs.append((*kit.train(made)[1:], made.evaluate(made.train_dataset)["eval_loss"]))

        # At one step, the ranks draw from different data sets, with different losses.
        model = copy.deepcopy(encoder)
        data = {"pairs": rows[:12], "scored": table(2, random.Random.random, 12)}
        data = datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in data.items()})
        # Older stock cached losses reduce after every mini-batch, and would hang here.
        ranking = kind if kind is CachedMultipleNegativesRankingLoss else losses.MultipleNegativesRankingLoss
        loss = {"pairs": ranking(model), "scored": losses.CoSENTLoss(model)}
        made = trainer(model, loss, data, st.SentenceTransformerTrainer, multi_dataset_batch_sampler="round_robin")
        runs.append((*kit.train(made)[1:], 0))
    for (expected, *their_losses), (found, *our_losses) in zip(runs[:3], runs[3:], strict=True):
        assert all(kit.error(ours[1], theirs[1]) < 1e-6 for ours, theirs in zip(found, expected, strict=True))
        torch.testing.assert_close(our_losses, their_losses, rtol=1e-6, atol=0)


@kit.WORLDS
def test_changing_the_import_changes_no_gradient_in_the_stock_trainer(world, encoder):
    kit.run(world, in_stock_trainer, encoder)


def own_parameters(encoder):
    rank, world = toys.place()
    rows = table(2, lambda generator: generator.randrange(3), 7)
    plain = losses.SoftmaxLoss(encoder, 16, 3).double()
    value, expected = toys.reference(plain, lambda loss: 3 * loss(*inputs(encoder, rows)))
    loss = Cached(plain, mini_batch_size=2)(*inputs(encoder, rows[rank::world]))
    assert all(parameter.grad is None for parameter in plain.parameters())
    (3 * loss).backward()
    assert 3 * loss.item() == pytest.approx(value)
    assert kit.error(kit.state(plain)[1], {name: grad for name, grad in expected.items() if grad is not None}) < 1e-9


def test_a_plain_loop_reduces_the_model_and_the_parameters_of_the_loss(encoder):
    kit.run(2, own_parameters, encoder)


def trained_classifier(encoder):
    rows = table(2, lambda generator: generator.randrange(3))
    plain = losses.SoftmaxLoss(encoder, 16, 3).double()
    twin, states = copy.deepcopy(plain), []
    trained = torch.nn.ModuleDict(plain.named_children())  # The trainer will put its wrapper into the loss.

    class Record(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            states.append(kit.state(trained))

    made = trainer(encoder, Cached(plain), rows)
    made.add_callback(Record())
    made.train()
    kit.assert_exact(twin, states, kit.global_batches(rows, 6), lambda loss, rows: loss(*inputs(encoder, rows)), 1e-9)


def test_the_gradients_of_a_loss_with_parameters_do_not_pile_up(encoder):
    kit.run(1, trained_classifier, encoder)


def test_flattened_inputs_are_cut_by_the_frameworks_own_functions(encoder):
    ids = torch.arange(9)[None]
    flat = {"input_ids": ids, "cu_seq_lens_q": torch.tensor([0, 2, 5, 9]), "cu_seq_lens_k": torch.tensor([0, 2, 5, 9])}
    pieces = CachedMultipleNegativesRankingLoss(encoder, mini_batch_size=2)._share(flat)
    assert [piece.take(range(piece.size))["input_ids"].tolist() for piece in pieces] == [
        [[0, 1, 2, 3, 4]],
        [[5, 6, 7, 8]],
    ]


def test_losses_that_cannot_be_wrapped_are_refused(encoder):
    ranking = losses.MultipleNegativesRankingLoss(encoder)
    with pytest.raises(TypeError, match="cached already"):
        Cached(losses.CachedMultipleNegativesRankingLoss(encoder))
    with pytest.raises(TypeError, match="more than sentence embeddings"):
        Cached(losses.AdaptiveLayerLoss(encoder, ranking))
    with pytest.raises(TypeError, match="positional"):
        Cached(ranking, 2)
    with pytest.raises(TypeError, match="inside"):
        losses.MatryoshkaLoss(encoder, Cached(ranking), [16])
    with pytest.raises(TypeError, match="no sentence embeddings"):
        Cached(torch.nn.ModuleDict({"model": st.CrossEncoder(encoder.tokenizer.name_or_path, device="cpu")}))


class Distilling(torch.nn.Module):
    def __init__(self, teacher, model):
        super().__init__()
        self.teacher, self.model = teacher, model

    def forward(self, features, labels):
        ours = self.model(dict(features[0]))["sentence_embedding"]
        with torch.no_grad():
            theirs = self.teacher(dict(features[0]))["sentence_embedding"]
        return {"distance": (ours - theirs.roll(1, 1)).square().mean(), "spread": -ours.std(0).mean()}


def test_a_loss_with_a_teacher_and_named_terms_under_a_later_mini_batch_size(encoder):
    model, rows, sizes = copy.deepcopy(encoder), table(1, count=6), set()
    plain = Distilling(encoder, model)
    terms = plain(*inputs(model, rows))
    expected = toys.reference(model, lambda twin: sum(Distilling(encoder, twin)(*inputs(twin, rows)).values()))[1]
    model[0].register_forward_hook(lambda *call: sizes.add(len(call[2]["attention_mask"])))
    loss = Cached(plain)
    loss(*inputs(model, rows))
    loss.mini_batch_size = 2
    loss(*inputs(model, rows))  # The trials of the fast paths have rows of their own.
    sizes.clear()
    model.zero_grad()
    found = loss(*inputs(model, rows))
    sum(found.values()).backward()
    torch.testing.assert_close(found, terms)
    assert sizes == {2} and kit.error(kit.state(model)[1], {k: g for k, g in expected.items() if g is not None}) < 1e-9
    with pytest.raises(ValueError, match="only be summed"):
        loss(*inputs(model, rows))["spread"].backward()


def mixed_columns(encoder):
    loss = CachedMultipleNegativesRankingLoss(encoder, **GATHER)
    data = datasets.DatasetDict({str(texts): datasets.Dataset.from_list(table(texts)) for texts in (2, 3)})
    for kind in (SentenceTransformerTrainer, st.SentenceTransformerTrainer):
        kit.assert_refuses(
            trainer(encoder, loss, data, kind, multi_dataset_batch_sampler="round_robin"), "same columns"
        )


def test_pairs_and_triplets_that_would_meet_in_one_loss_are_refused(encoder):
    kit.run(2, mixed_columns, encoder)
