"""Programs written for the `grad_cache` package, against one plain pass."""

import copy
import warnings

import language_models
import pytest
import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
import toys
import transformers
from integrations import kit
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import wholebatch as wb
from wholebatch.integrations.grad_cache import GradCache, RandContext
from wholebatch.integrations.grad_cache.functional import cached, cat_input_tensor, gather_input_tensor
from wholebatch.integrations.grad_cache.loss import (
    ContrastiveLossWithQueryClosure,
    DistributedContrastiveLoss,
    SimpleContrastiveLoss,
)


class Tower(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 3)).double()

    def forward(self, x, gain=1):
        return self.layers(x * gain)


class Pair(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.query, self.doc = Tower(dropout), Tower(dropout)
        self.scale = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))


def data(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def contrastive(x, y, every=1, scale=1):
    return F.cross_entropy(scale * x @ y.T, torch.arange(len(x)) * every)


def assert_gradient(model, plain, run):
    loss, expected = toys.reference(model, plain)
    model.zero_grad()
    found = run()
    assert found.item() == pytest.approx(loss) and not found.requires_grad
    toys.assert_same(toys.gradients(model), expected)


FORMS = {
    "tensor": lambda x, gain: x * gain,
    "list": lambda x, gain: [x, gain],
    "mapping": lambda x, gain: {"x": x, "gain": gain},
    "encoding": lambda x, gain: transformers.BatchEncoding({"x": x, "gain": gain}),
    "both": lambda x, gain: ([x], {"gain": gain}),
}


@pytest.mark.parametrize("chunks", [2, [3, 100], None])
@pytest.mark.parametrize("form", FORMS)
def test_input_forms(form, chunks):
    model, x, y, gain = Pair(), data(5, 4), data(10, 4), data(5, 1)
    cache = GradCache([model.query, model.doc], chunks, SimpleContrastiveLoss(n_hard_negatives=1, scale=3))
    assert_gradient(
        model,
        lambda model: 5 * contrastive(model.query(x, gain), model.doc(y), 2, 3),
        lambda: cache(FORMS[form](x, gain), y, reduction="sum"),
    )


def test_own_splitting_and_representations_with_tied_models_and_accumulation():
    class Opaque:
        def __init__(self, x):
            self.x = x

    class Unpacking(Tower):
        def forward(self, opaque):
            return {"pooled": super().forward(opaque.x)}

    model, x, y = Unpacking(), data(5, 4), data(5, 4)
    cache = GradCache(
        [model, model],
        2,
        SimpleContrastiveLoss(),
        split_input_fn=lambda opaque, size: [Opaque(part) for part in opaque.x.split(size)],
        get_rep_fn=lambda output: output["pooled"],
    )

    def twice():
        return sum(cache.cache_step(Opaque(x), Opaque(y), no_sync_except_last=True) for _ in range(2))

    assert_gradient(model, lambda model: 2 * contrastive(*(model(Opaque(z))["pooled"] for z in (x, y))), twice)


def test_dropout_draws_what_a_pass_over_the_chunks_would():
    model, x, y = Pair(dropout=0.5), data(5, 4), data(5, 4)

    def plain(model):
        torch.manual_seed(1)
        return contrastive(
            *(torch.cat([tower(c) for c in z.split(2)]) for tower, z in ((model.query, x), (model.doc, y)))
        )

    def by_class():
        torch.manual_seed(1)
        return GradCache([model.query, model.doc], 2, SimpleContrastiveLoss())(x, y)

    def by_functions():
        torch.manual_seed(1)
        return functional_step(model.query, model.doc, x, y, cat_input_tensor(contrastive))

    assert_gradient(model, plain, by_class)
    assert_gradient(model, plain, by_functions)


def functional_step(query, doc, x, y, loss_fn):
    call = cached(lambda model, chunk: model(chunk))
    passes = [[call(model, chunk) for chunk in z.split(2)] for model, z in ((query, x), (doc, y))]
    loss = loss_fn(*([reps for reps, _ in side] for side in passes))
    loss.backward()
    for reps, closure in passes[0] + passes[1]:
        closure(reps)
    return loss.detach()


def test_a_cached_call_with_several_outputs_returns_them_beside_its_closure():
    model, x, y = Pair(), data(5, 4), data(5, 4)

    def run():
        queries, docs, closure = cached(lambda model: (model.query(x), model.doc(y)))(model)
        (loss := contrastive(queries, docs)).backward()
        closure((queries, docs))
        return loss.detach()

    assert_gradient(model, lambda model: contrastive(model.query(x), model.doc(y)), run)


def test_models_and_a_scaler_that_are_assigned_later_are_used():
    model, x, y = Pair().float(), data(5, 4).float(), data(5, 4).float()
    cache = GradCache([Tower().float(), Tower().float()], 2, SimpleContrastiveLoss())
    cache(x, y)
    cache.models = [model.query, model.doc]
    expected = toys.reference(model, lambda model: contrastive(model.query(x), model.doc(y)))[1]
    for scale in (1, 128, 16):
        if scale > 1:
            cache.fp16, cache.scaler = True, torch.amp.GradScaler("cpu", init_scale=scale)
        model.zero_grad()
        cache(x, y)
        found = model.query.layers[0].weight.grad / scale
        toys.assert_same({"w": found}, {"w": expected["query.layers.0.weight"]}, 2e-2)


@pytest.mark.parametrize("name", ["forward_no_grad", "build_cache", "forward_backward"])
def test_a_subclass_is_told_that_its_own_passes_would_not_run(name):
    with pytest.raises(TypeError, match=f"defines {name}.*Override split_inputs"):
        type("Own", (GradCache,), {name: lambda self: None})


def test_rand_context_repeats_draws_and_then_goes_on():
    context = RandContext(torch.zeros(1))
    first, second = torch.rand(3), torch.rand(3)
    with context:
        assert torch.equal(torch.rand(3), first)
    assert not any(torch.equal(torch.rand(3), earlier) for earlier in (first, second))


def test_fp16_scales_the_gradient_but_not_the_loss():
    model, x, y = Pair().float(), data(5, 4).float(), data(5, 4).float()
    loss, expected = toys.reference(model, lambda model: contrastive(model.query(x), model.doc(y)))
    scaler = torch.amp.GradScaler("cpu", init_scale=128)
    found = GradCache([model.query, model.doc], 2, SimpleContrastiveLoss(), fp16=True, scaler=scaler)(x, y)
    assert found.item() == pytest.approx(loss, rel=1e-2)
    toys.assert_same({"w": model.query.layers[0].weight.grad / 128}, {"w": expected["query.layers.0.weight"]}, 2e-2)


def test_bad_arguments_name_the_fix():
    model, loss = Tower(), SimpleContrastiveLoss()
    with pytest.raises(TypeError, match="positional"):
        SimpleContrastiveLoss(1, 20.0)
    with pytest.raises(ValueError, match="scaler"):
        GradCache([model], 2, loss, fp16=True)
    with pytest.raises(ValueError, match="one for each model"):
        GradCache([model, model], [2], loss)
    with pytest.raises(ValueError, match="split_input_fn"):
        GradCache([model, model], 2, loss)([data(4, 4), data(3, 1)], data(4, 4))
    with pytest.raises(ValueError, match="n_hard_negatives"):
        GradCache([model, model], 2, loss)(data(2, 4), data(4, 4))


def distributed():
    rank, world = toys.place()
    for seed, first in enumerate([3, 5, 7, 0]):
        torch.manual_seed(seed)
        model, x, y = Pair(), data(7, 4), data(14, 4)
        own = slice(None) if world == 1 else [slice(0, first), slice(first, 7)][rank]
        mine = x[own], y.view(7, 2, 4)[own].flatten(0, 1)
        towers = [DistributedDataParallel(tower) if seed % 2 else tower for tower in (model.query, model.doc)]
        cache = GradCache(towers, 2, DistributedContrastiveLoss(1, scale=model.scale))
        for _ in range(3):
            assert_gradient(
                model,
                lambda model, x=x, y=y: contrastive(model.query(x), model.doc(y), 2, model.scale),
                lambda cache=cache, mine=mine: cache(*mine, no_sync_except_last=True),
            )

    assert (cache.loss_fn.rank, cache.loss_fn.word_size) == (rank, world)
    x, y = data(world, 4, 4), data(world, 4, 4)

    def averaged(model):
        return sum(contrastive(model.query(x[index]), model.doc(y[index])) for index in range(world)) / world

    def with_closure():
        cache = GradCache([model.doc], 2, ContrastiveLossWithQueryClosure())
        dist.all_reduce(loss := cache(y[rank], query_closure=lambda: model.query(x[rank])))
        return loss / world

    assert_gradient(model, averaged, with_closure)

    loss_fn = cat_input_tensor(gather_input_tensor(contrastive))
    assert_gradient(
        model,
        lambda model: contrastive(model.query(x.flatten(0, 1)), model.doc(y.flatten(0, 1))),
        lambda: functional_step(*towers, x[rank], y[rank], loss_fn),
    )


@kit.WORLDS
def test_distributed_losses_give_the_whole_batch_gradient_on_unequal_shares(world):
    ranks.run(world, distributed)


def factor():
    model, x, said = Pair(), data(4, 4), []
    for times in (1, 2, 3):
        gathered = cat_input_tensor(gather_input_tensor(lambda x, y, times=times: contrastive(x, y) * times))
        for run in (
            lambda loss=gathered: functional_step(model.query, model.doc, x, x, loss),
            lambda times=times: GradCache([model.query] * 2, 2, lambda *z: times * DistributedContrastiveLoss()(*z))(
                x, x
            ),
            lambda times=times: GradCache([model.query] * 2, 2, lambda *z: times * contrastive(*z))(x, x),
        ):
            with language_models.notices() as messages:
                run()
            said.append(sum("Remove it" in message for message in messages))
    return said


def test_a_gathered_loss_times_the_number_of_processes_is_pointed_out():
    assert ranks.run(2, factor) == [[0, 0, 0, 1, 1, 0, 0, 0, 0]] * 2


def common_mistake():
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            cache = GradCache([self.model, self.model], chunk_sizes=1, loss_fn=DistributedContrastiveLoss())
            return cache(inputs["query"], inputs["doc"]).requires_grad_()

    def whole(model, rows):
        return contrastive(*(model(torch.stack([row[side] for row in rows])) for side in ("query", "doc")))

    rows = [{"query": data(4), "doc": data(4)} for _ in range(12)]
    arguments = kit.arguments(gradient_accumulation_steps=1, remove_unused_columns=False)
    trainer = Trainer(Tower(), arguments, train_dataset=rows)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kit.assert_trains_exactly(trainer, rows, whole, 1e-6)
    said = [str(warning.message) for warning in caught if warning.category is wb.Notice]
    assert len(said) == 1 and "chunk size of 1 is wasteful" in said[0]
    return copy.deepcopy(trainer.model.state_dict())


def test_a_cache_on_the_unwrapped_model_inside_compute_loss_keeps_replicas_identical():
    first, second = kit.run(2, common_mistake)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_closure_replays_under_the_autocast_of_its_call():
    model, seen = nn.Linear(3, 2), []
    with torch.autocast("cpu", torch.bfloat16):
        reps, closure = cached(lambda model, x: seen.append(model(x)) or seen[-1])(model, torch.ones(2, 3))
    reps.sum().backward()
    closure(reps)
    assert [output.dtype for output in seen] == [torch.bfloat16] * 2 and model.bias.grad.tolist() == [2, 2]
