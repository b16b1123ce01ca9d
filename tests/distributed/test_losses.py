"""The built-in objectives on small Hugging Face models, fast paths included."""

import tempfile
from unittest import mock

import language_models as lm
import pytest
import torch
import torch.nn.functional as F
import toys
import transformers
from distributed import engines
from safetensors.torch import save_file

import wholebatch as wb
from wholebatch.fast.head import Head
from wholebatch.schedule import Tape

TOLERANCE = 1e-4  # fp32


def layers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Layer")]


def mine(rows, first):
    return wb.Rows(rows[first:] if toys.place()[0] else rows[:first], lm.collate)


def causal(engine, model, units=layers, plain=lm.per_row_loss):
    rows = lm.examples()
    held = engines.under(engine, model, units=units, **({"zero_optimization": ROOMY} if engine != "fsdp" else {}))
    cases = [(mine(rows, first), lambda model: plain(model, rows)) for first in (6, 0)]
    step = engines.assert_exact(held, wb.losses.causal_lm(), cases, TOLERANCE, micro_tokens=80)
    assert step.check(mine(rows[:3], 2)).ok
    return lm.paths(step) - lm.KERNELS


ROOMY = {"reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 100}


def tied_llama(engine):
    assert causal(engine, lm.build("llama", tie_word_embeddings=True)) == lm.FAST


def a_head_sharded_on_its_own(engine):
    assert causal(engine, lm.build("gemma2", tie_word_embeddings=False), lambda m: [*layers(m), m.lm_head]) == lm.FAST


def a_head_that_backward_computes_again(engine):
    """As in fp16, and under any loss but the plain sum."""
    with mock.patch.object(Head, "logprobs", lambda *args, own=Head.logprobs, **_: own(*args)):
        tied_llama(engine)
        a_head_sharded_on_its_own(engine)


def prefix_trees(engine):
    """The processes have trees of other shapes, or none. Only the top of the second model trains."""
    rows = [*lm.tree(1), *lm.tree(6, rows=3), *({"input_ids": [x] * 5, "labels": [x] * 5} for x in range(3, 9))]
    for model in (lm.build("qwen3_5_text"), lm.build("llama")):
        if model.config.model_type == "llama":
            model.model.embed_tokens.requires_grad_(False), model.model.layers[0].requires_grad_(False)
        held = engines.under(engine, model, units=layers, **({"zero_optimization": ROOMY} if engine != "fsdp" else {}))
        cases = [(mine(rows, first), lambda model: lm.per_row_loss(model, rows)) for first in (0, 11, 8)]
        with mock.patch.object(Tape, "_call", autospec=True, side_effect=Tape._call) as call:
            engines.assert_exact(held, wb.losses.causal_lm(), cases, TOLERANCE, micro_tokens=24)
        assert max(args[1].micro.batch.width for args, _ in call.call_args_list) <= 24  # Dummy passes too.


def lora_with_checkpointing(engine):
    model = lm.build("llama")
    model.gradient_checkpointing_enable()
    assert causal(engine, lm.adapt(model), lambda m: list(m.get_base_model().model.layers)) >= lm.FAST


def experts_with_a_balance_loss(engine):
    model = lm.build("mixtral", experts_implementation="eager")
    causal(engine, model, plain=lambda model, rows: model(**lm.collate(rows)).loss)


def four_bit_base(engine):
    """As users load it, with bitsandbytes' own layers."""

    def load():
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
        return lm.adapt(transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=bits))

    with tempfile.TemporaryDirectory() as folder:
        plain = lm.build("llama")
        plain.config.save_pretrained(folder)
        save_file(plain.state_dict(), f"{folder}/model.safetensors")
        model, twin = load(), load()
    rows = lm.examples()[:3]
    lm.per_row_loss(twin, rows).backward()
    held = engines.under(engine, model, units=lambda model: list(model.get_base_model().model.layers))
    wb.Step(held.model, wb.losses.causal_lm(), micro_rows=1).backward(mine(rows, 2))
    engines.assert_close(held.update(), toys.gradients(twin), TOLERANCE)


def info_nce(engine):
    def encode(model, micro):
        return model(input_ids=micro["input_ids"], attention_mask=micro["attention_mask"]).last_hidden_state[:, 0]

    def plain(model):
        query, positive = (F.normalize(encode(model, lm.collate(part)), dim=-1) for part in (rows[:3], rows[3:6]))
        return F.cross_entropy(model.log_scale.exp() * query @ positive.T, torch.arange(3))

    rows, model = lm.examples(), lm.build("bert", transformers.AutoModel)
    model.log_scale = torch.nn.Parameter(torch.tensor([2.0]))
    options = {"zero_optimization": ROOMY, "rate": 0.02} if engine != "fsdp" else {}
    held = engines.under(engine, model, units=lambda model: list(model.encoder.layer), **options)
    cases = [({"query": mine(rows[:3], n), "positive": mine(rows[3:6], n)}, plain) for n in (2, 0)]
    objective = wb.losses.info_nce(encode, scale=lambda model: model.log_scale.exp())
    engines.assert_exact(held, objective, cases, 1e-3, micro_rows=2)


CASES = [
    prefix_trees,
    tied_llama,
    a_head_sharded_on_its_own,
    lora_with_checkpointing,
    experts_with_a_balance_loss,
    info_nce,
]
CASES += [a_head_that_backward_computes_again]


@pytest.fixture(scope="module", autouse=True)
def _imported_before_the_ranks_fork():
    for name in ("llama", "gemma2", "mixtral", "bert"):
        lm.build(name)
    lm.adapt(lm.build("llama"))
    wb.losses.causal_lm()


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_cases(engine):
    engines.run_each(engine, CASES)


@pytest.mark.parametrize("engine", ["zero1", "zero2"])
def test_prefix_trees(engine):
    engines.run(engine, prefix_trees)


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_four_bit_base(engine):
    if engine == "fsdp" and torch.__version__ < "2.13":
        pytest.skip("This torch's fully_shard takes floating-point parameters only.")
    engines.run(engine, four_bit_base)
