"""`causal_lm()` against the naive loss, by architecture, adapter, precision and process count."""

import copy
from functools import partial

import accelerate
import peft
import pytest
import ranks
import torch
import torch.distributed as dist
import transformers
from language_models import (
    CONFIGS,
    FAST,
    PADDED,
    adapt,
    build,
    collate,
    error,
    examples,
    notices,
    outcome,
    per_row_loss,
    shapes,
    stepped,
    take_gradients,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import wholebatch as wb
from wholebatch.fast import head

ROUNDING = 3e-5
ROWS = examples()
LORA = FAST | {"lora"}

MODELS = {
    "plain": (partial(build, "llama"), FAST),
    "eager attention": (partial(build, "llama", attn_implementation="eager"), FAST),
    "tied head": (partial(build, "llama", tie_word_embeddings=True), FAST),
    "head with a bias": (partial(build, "phi"), FAST),
    "soft-capping": (partial(build, "gemma2"), FAST),
    "multiplied logits": (partial(build, "cohere"), FAST),
    "divided logits": (partial(build, "granite"), FAST),
    "sliding window": (partial(build, "mistral"), FAST),
    "learned positions": (partial(build, "gpt2"), FAST),
    "positions from the mask": (partial(build, "opt"), FAST),
    "alibi": (partial(build, "bloom"), PADDED),
    "convolutional hybrid": (partial(build, "lfm2"), FAST),
    "state-space hybrid": (partial(build, "bamba"), PADDED),
    "state space": (partial(build, "mamba"), PADDED),
    "experts without balance": (partial(build, "mixtral", output_router_logits=False), FAST),
    "lora": (lambda: adapt(build("llama")), LORA),
    "lora on biased layers": (lambda: adapt(build("phi")), LORA),
    "dora": (lambda: adapt(build("llama"), use_dora=True), FAST),
    "adapted head": (lambda: adapt(build("llama"), ["q_proj", "lm_head"]), LORA),
    "saved head": (lambda: adapt(build("granite"), ["v_proj"], modules_to_save=["lm_head"]), LORA),
    "prompt tuning": (lambda: tune(peft.PromptTuningConfig), PADDED),
    "prefix tuning": (lambda: tune(peft.PrefixTuningConfig), PADDED),
}


def tune(kind):
    return peft.get_peft_model(build("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=3))


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setitem(head.CHUNK, "cpu", 64 * 7)


@pytest.mark.parametrize("name", MODELS)
def test_equals_each_row_alone(name):
    make, paths = MODELS[name]
    model = make()
    expected = outcome(model, per_row_loss(model, ROWS))
    with notices() as said, shapes(model) as passes:
        got = stepped(model, collate(ROWS, extra=3), micro_tokens=90)
    assert error(got, expected) < ROUNDING
    assert got[2] == paths
    assert len(said) == ("pack" not in paths)
    assert len(passes) > 1
    assert all(rows == 1 if "pack" in paths else width <= 30 for rows, width in passes)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_first_token_is_a_target_where_a_tuned_prompt_predicts_it(kind, fast):
    model, batch = tune(kind), collate([row | {"labels": row["input_ids"]} for row in ROWS[1:]] + ROWS[:1])
    with notices():
        got = stepped(model, batch, micro_rows=3, fast=fast)
    assert error(got, outcome(model, model(**batch).loss)) < ROUNDING


def _two_ranks():
    share = ROWS[:2] if dist.get_rank() == 0 else ROWS[2:]
    found = {name: stepped(make(), wb.Rows(share, collate), micro_rows=3) for name, (make, _) in MODELS.items()}
    found["balance"] = stepped(build("mixtral"), wb.Rows(share, collate), micro_rows=3)
    found["balance, one rank empty"] = stepped(build("mixtral"), wb.Rows(ROWS * dist.get_rank(), collate), micro_rows=3)
    return found


def test_two_processes():
    expected = {}
    for name, (make, paths) in MODELS.items():
        model = make()
        expected[name] = *outcome(model, per_row_loss(model, ROWS)), paths
    model = build("mixtral")
    expected["balance"] = expected["balance, one rank empty"] = *outcome(model, model(**collate(ROWS)).loss), FAST
    for found in ranks.run(2, _two_ranks):
        for name, reference in expected.items():
            assert error(found[name], reference) < ROUNDING, name
            assert found[name][2] == reference[2], name


@pytest.mark.parametrize("fast", [False, ["trim"], ["pack"], ["pack", "share"], ["head"], ["lora"]], ids=str)
def test_each_rewrite_alone(fast):
    model = adapt(build("gemma2"))
    expected = outcome(model, per_row_loss(model, ROWS))
    with notices() as said, shapes(model) as passes:
        got = stepped(model, collate(ROWS, extra=3), wb.losses.causal_lm(fast=fast))
    assert error(got, expected) < ROUNDING
    assert got[2] == set(fast or ()) and not said
    tokens = sum(len(row["input_ids"]) for row in ROWS)
    if "pack" in got[2]:
        assert passes == [(1, tokens - (8 + 5) * ("share" in got[2]))]
    else:
        assert passes == [(7, 30 if "trim" in got[2] else 33)]


def test_unknown_rewrite():
    with pytest.raises(ValueError, match="'packing'"):
        wb.losses.causal_lm(fast={"packing"})


@pytest.mark.parametrize("options", [{"micro_rows": 1}, {"micro_tokens": 70}, {"micro_rows": 3, "memory": 1}], ids=str)
@pytest.mark.parametrize("fast", [True, False])
def test_balance_loss_is_that_of_the_whole_batch(options, fast):
    model, batch = build("mixtral"), collate(ROWS)
    output = model(**batch)
    expected = outcome(model, output.loss)
    step = wb.Step(model, wb.losses.causal_lm(fast=fast), **options)
    with notices() as said:
        result = step.backward(batch)
    assert error((result.loss, take_gradients(model)), expected) < ROUNDING
    assert result.terms["balance"] == pytest.approx(output.aux_loss.item(), rel=1e-6)
    assert result.counts == {"loss": (batch["labels"] != -100).sum(), "balance": batch["attention_mask"].sum()}
    assert step.evaluate(batch).loss == pytest.approx(expected[0], rel=1e-6)
    assert not said


def test_unusual_balance_loss_is_refused(monkeypatch):
    code = transformers.models.mixtral.modeling_mixtral
    usual = code.load_balancing_loss_func
    monkeypatch.setattr(code, "load_balancing_loss_func", lambda *args: usual(*args) ** 2)
    with pytest.raises(ValueError, match="output_router_logits=False"):
        stepped(build("mixtral"), collate(ROWS))
    model, batch = build("mixtral"), collate(ROWS) | {"output_router_logits": False}
    assert error(stepped(model, batch, micro_rows=3), outcome(model, model(**batch).loss)) < ROUNDING


def bamba(z_loss):
    sizes = {
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": 4,
        "mamba_chunk_size": 8,
        "attn_layer_indices": [1],
    }
    config = transformers.BambaConfig(**CONFIGS["llama"], **sizes, z_loss_coefficient=z_loss)
    return transformers.BambaForCausalLM(config)


def penalised(when):
    """Its term is 0 at the first weights."""
    model = build("llama")
    model.gain, own = torch.nn.Parameter(torch.zeros(8)), model.loss_function
    model.loss_function = lambda *args, **kwargs: own(*args, **kwargs) + when(model) * model.gain.abs().sum()
    return model


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    "make",
    [lambda: bamba(1e-4), lambda: penalised(lambda model: True), lambda: penalised(lambda model: model.training)],
)
def test_a_term_that_the_model_adds_to_its_loss_is_refused(make, fast):
    with pytest.raises(ValueError, match="own loss differs"):
        stepped(make(), collate(ROWS), fast=fast)


def test_such_a_model_without_its_term_is_exact():
    model = bamba(0.0)
    with notices():
        assert error(stepped(model, collate(ROWS), micro_rows=4), outcome(model, model(**collate(ROWS)).loss)) < 1e-4


def test_an_encoder_decoder_is_refused():
    config = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    batch = collate(ROWS)
    with pytest.raises(ValueError, match="encoder-decoder"):
        stepped(transformers.T5ForConditionalGeneration(config), batch | {"decoder_input_ids": batch["input_ids"]})


def test_labels_that_a_model_expects_shifted_are_not_shifted_again():
    batch = collate(ROWS)
    with pytest.raises(ValueError, match="own loss differs"):
        stepped(build("blenderbot-small"), batch | {"labels": batch["labels"].roll(-1, 1)})


def checkpointed(model, kind):
    if kind == "wrapper":
        apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("DecoderLayer"))
    else:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
        model.enable_input_require_grads()
    return model


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "wrapper"])
@pytest.mark.parametrize("make", [lambda: adapt(build("mistral")), lambda: build("mixtral")], ids=["lora", "balance"])
def test_gradient_checkpointing(make, kind):
    model = make()
    expected = outcome(model, model(**collate(ROWS)).loss)
    calls = []
    next(m for name, m in model.named_modules() if name.endswith("self_attn")).register_forward_pre_hook(
        lambda module, args: calls.append(module.training and torch.is_grad_enabled())
    )
    loss, grads, paths = stepped(checkpointed(model, kind), collate(ROWS), micro_rows=4)
    grads = {name.replace("_checkpoint_wrapped_module.", ""): grad for name, grad in grads.items()}
    assert error((loss, grads), expected) < ROUNDING
    assert paths >= FAST and sum(calls) == 4


def quantised(folder, bits, threshold=0.0):
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} if bits == 4 else {"load_in_8bit": True}
    config = transformers.BitsAndBytesConfig(**options, llm_int8_threshold=threshold)
    return adapt(transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config))


def test_outlier_columns_that_depend_on_the_pass_are_refused(tmp_path):
    build("llama", hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(tmp_path)
    model = quantised(tmp_path, 8, threshold=1.0)
    with notices():
        assert error(stepped(model, collate(ROWS), micro_rows=2), outcome(model, per_row_loss(model, ROWS))) < ROUNDING
    with pytest.raises(ValueError, match="llm_int8_threshold=0"):  # Only now does it look for them on a CPU.
        stepped(model.eval(), collate(ROWS))


def _quantised_rank(folder, bits):
    share = wb.Rows(ROWS[dist.get_rank() :: 2], collate)
    return [stepped(checkpointed(quantised(folder, bits), kind), share, micro_rows=2) for kind in ("reentrant", "non")]


# An 8-bit layer rounds its inputs and gradients to 8 and 11 bits, so fp32 rounding before it can move them that much.
@pytest.mark.parametrize(("bits", "tolerance"), [(4, ROUNDING), (8, 2e-2)])
def test_quantised_base_with_checkpointing_on_two_processes(tmp_path, bits, tolerance):
    build("llama", hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(tmp_path)
    model = quantised(tmp_path, bits)
    expected = outcome(model, per_row_loss(model, ROWS))
    for found in ranks.run(2, _quantised_rank, tmp_path, bits):
        for got in found:
            assert error(got, expected) < tolerance
            assert got[2] == (LORA if bits == 4 else FAST)


@pytest.mark.parametrize("name", ["tied head", "soft-capping", "lora on biased layers", "adapted head"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_is_as_accurate_as_the_models_own(name, dtype):
    make, paths = MODELS[name]
    model, scale = make(), 256.0
    exact = outcome(model, per_row_loss(model, ROWS))
    with torch.autocast("cpu", dtype):
        own = per_row_loss(model, ROWS)
    own = own.item(), outcome(model, own * scale)[1]
    with torch.autocast("cpu", dtype):
        got = stepped(model, collate(ROWS), micro_rows=4, scaler=torch.amp.GradScaler("cpu", init_scale=scale))
    own, ours = ((loss, {key: grad / scale for key, grad in grads.items()}) for loss, grads in (own, got[:2]))
    assert ROUNDING < error(ours, exact) < 2 * error(own, exact)
    assert got[2] == paths


def test_model_spread_by_accelerate(tmp_path):
    model = build("granite")
    expected = outcome(model, per_row_loss(model, ROWS))
    places = dict.fromkeys([*(f"model.{name}" for name, _ in model.model.named_children()), "lm_head"], "cpu")
    got = stepped(accelerate.dispatch_model(model, places, force_hooks=True), collate(ROWS), micro_rows=4)
    assert error(got, expected) < ROUNDING
    assert got[2] == FAST


def test_evaluation():
    model = adapt(build("gemma2"))
    step = wb.Step(model, wb.losses.causal_lm(), micro_rows=3)
    assert step.evaluate(collate(ROWS)).loss == pytest.approx(per_row_loss(model, ROWS).item(), rel=1e-6)
    assert not take_gradients(model)


def test_model_is_left_as_it_was():
    model = checkpointed(adapt(build("llama")), "non-reentrant")
    prompt = torch.tensor([ROWS[0]["input_ids"]])

    def state():
        generated = model.eval().generate(input_ids=prompt, max_new_tokens=4, do_sample=False).tolist()
        logits = model.train()(**collate(ROWS)).logits.tolist()
        attributes = [(*sorted(vars(m)), vars(m).get("_gradient_checkpointing_func")) for m in model.modules()]
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
        return generated, logits, attributes, hooks, copy.deepcopy(vars(model.config)), list(model.state_dict())

    before = state()
    step = wb.Step(model, wb.losses.causal_lm())
    step.backward(collate(ROWS))
    assert state() == before

    for failing_call in (1, 2):  # in forward, then in its recomputation
        calls = iter(range(failing_call - 1, -1, -1))
        layer = model.get_decoder().layers[1].mlp

        def fail(module, args, calls=calls):
            if module.training and torch.is_grad_enabled():
                next(calls) ** -1

        hook = layer.register_forward_pre_hook(fail)
        with hook, pytest.raises(ZeroDivisionError):
            step.backward(collate(ROWS))
        assert state() == before


@pytest.mark.parametrize("balance", [False, True])
def test_lora_on_the_weights_of_experts(balance):
    model = adapt(build("mixtral", output_router_logits=balance), target_parameters=["experts.down_proj"])
    batch = collate(examples())
    expected = outcome(model, model(**batch).loss)
    assert any("experts" in name for name in expected[1])
    assert error(stepped(model, batch, micro_rows=2), expected) < 3e-5


def test_sparse_attention_keeps_the_width_by_which_it_breaks_ties():
    # Under sdpa in transformers 5.17, its rows without padding see later tokens.
    model, batch = build("doge", keep_window_size=16, attn_implementation="eager"), collate(examples())
    with notices() as said:
        got = stepped(model, batch, micro_rows=1)
    assert got[2] == {"head"} and "breaks ties" in str(said[0])
    assert error(got, outcome(model, model(**batch, use_cache=False).loss)) < 3e-5


def test_layers_that_share_keys_are_packed():
    sizes = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = build("gemma4_text", num_kv_shared_layers=2, sliding_window=16, **sizes, **layers)
    got = stepped(model, collate(examples()), micro_rows=3)
    assert got[2] == FAST and error(got, outcome(model, per_row_loss(model, examples()))) < 3e-5


def centre_over_the_pass(layer):
    layer.register_forward_hook(lambda module, args, output: output - output.mean((0, 1)))


@pytest.mark.parametrize("fast", [True, False])
def test_a_model_that_mixes_rows_is_not_cut(fast):
    model, batch, objective = build("llama"), collate(examples()), wb.losses.causal_lm(fast=fast)
    centre_over_the_pass(model.model.layers[0].mlp)
    with notices():
        assert error(stepped(model, batch, objective), outcome(model, model(**batch).loss)) < 3e-5
        assert stepped(model, batch, objective, micro_rows=2, batch_norm="per-pass")[0] > 0
        with pytest.raises(ValueError, match="depends on the other rows"):
            stepped(model, batch, objective, micro_rows=2)


def test_an_encoder_that_mixes_rows_is_not_cut():
    model, rows = build("bert", transformers.AutoModel), collate(examples())
    del rows["labels"]
    centre_over_the_pass(model.encoder.layer[0].intermediate)
    step = wb.Step(model, wb.losses.info_nce(lambda model, x: model(**x).last_hidden_state[:, 0]), micro_rows=2)
    with notices(), pytest.raises(ValueError, match="depends on the other rows"):
        step.backward({"query": rows, "positive": rows})


def test_rows_that_meet_only_with_a_weight_of_zero_are_cut():
    model, batch = build("llama"), collate(examples())
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output + 0 * output.mean((0, 1)))
    with notices():
        assert error(stepped(model, batch, micro_rows=2), outcome(model, model(**batch).loss)) < 3e-5
