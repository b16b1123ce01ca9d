"""Tiny random language models, batches for them, and the naive loss."""

import random
import warnings
from contextlib import contextmanager

import peft
import torch
import torch.nn.functional as F
import transformers

import wholebatch as wb
from wholebatch import errors
from wholebatch.objectives import model_context

VOCABULARY = 64
FAST = {"trim", "pack", "share", "head"}
PADDED = {"trim", "head"}
KERNELS = {"attention", "tail", "rotary"}  # On wherever they apply. Which models get them is tested apart.

_BASE = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
_BASE |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HEADS = _BASE | {"num_attention_heads": 4}
# Fewer positions than a pack has tokens, and windows that are longer than the trial's rows but shorter than ours.
_LLAMA = _HEADS | {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8, "max_position_embeddings": 40}
_WINDOW = {"sliding_window": 16}
_CHUNKS = {"attention_chunk_size": 16, "no_rope_layers": [1, 0]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5, "output_router_logits": True}
_DELTA_RULE = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QUIET = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "intermediate_size": 48}

CONFIGS = {
    "llama": _LLAMA,
    "gemma2": _LLAMA | _WINDOW | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": _LLAMA | _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "llama4_text": _LLAMA | _CHUNKS | {"intermediate_size_mlp": 48, "moe_layers": [], "floor_scale": 4},
    "qwen3": _LLAMA,
    "cohere": _LLAMA | {"logit_scale": 0.25},
    "granite": _LLAMA | {"logits_scaling": 4.0},
    "mistral": _LLAMA | _WINDOW,
    "gpt2": _HEADS | {"n_positions": 40, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "opt": _HEADS | {"ffn_dim": 48, "word_embed_proj_dim": 32, "max_position_embeddings": 40, "dropout": 0.0},
    "phi": _LLAMA,
    "bloom": _HEADS,
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": _LLAMA | _DELTA_RULE | {"layer_types": ["linear_attention", "full_attention"]},
    "gpt_oss": _LLAMA | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "bamba": _LLAMA | {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "mamba": _BASE | {"state_size": 4},
    "mixtral": _LLAMA | _EXPERTS,
    "bert": _HEADS | _QUIET | {"max_position_embeddings": 40},
    "roberta": _HEADS | _QUIET | {"max_position_embeddings": 40},
    "esm": _HEADS | _QUIET | {"token_dropout": True, "mask_token_id": 4, "position_embedding_type": "rotary"},
    "modernbert": _HEADS | {"intermediate_size": 48, "local_attention": 28, "cls_token_id": 1, "sep_token_id": 2},
    "blenderbot-small": _BASE | {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48},
}


def build(name, kind=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(name, **CONFIGS.get(name, _LLAMA) | changes))
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.train()


def adapt(model, targets="all-linear", **options):
    """With B drawn at random, since A has no gradient while B is zero."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets, init_lora_weights=False, **options)
    config.task_type = "CAUSAL_LM"
    return peft.get_peft_model(model, config).train()


def examples(lengths=(30, 9, 26, 2, 17, 25, 6)):
    """Some begin alike, with targets in the common part, and the last has no target."""
    generator = torch.Generator().manual_seed(2)
    ids = [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]
    ids[2][:8], ids[4][:5] = ids[0][:8], ids[0][:5]
    prompts = [1 + index % 3 for index in range(len(ids) - 1)] + [lengths[-1]]
    return [{"input_ids": row, "labels": [-100] * n + row[n:]} for row, n in zip(ids, prompts, strict=True)]


def tree(seed, rows=8, longest=38, vocabulary=VOCABULARY):
    """Random rows, each of which goes on from a part of another. Some are equal, and some targets are common."""
    generator, found = random.Random(seed), [[]]
    for _ in range(rows):
        other = generator.choice(found[-3:])
        ids = other[: generator.randint(len(other) // 3, len(other) + 2)]
        found.append(
            (ids + generator.choices(range(3, vocabulary), k=generator.choice([0, 1, 2, 9, 20])) or [3, 4])[:longest]
        )
    return [{"input_ids": ids, "labels": [x if generator.random() < 0.7 else -100 for x in ids]} for ids in found[1:]]


def distinct(rows):
    return len({tuple(row["input_ids"][: end + 1]) for row in rows for end in range(len(row["input_ids"]))})


def collate(rows, left=False, extra=0):
    width = max(len(row["input_ids"]) for row in rows) + extra

    def pad(values, filler):
        padding = [filler] * (width - len(values))
        return padding + values if left else values + padding

    return {
        "input_ids": torch.tensor([pad(row["input_ids"], 0) for row in rows]),
        "attention_mask": torch.tensor([pad([1] * len(row["input_ids"]), 0) for row in rows]),
        "labels": torch.tensor([pad(row["labels"], -100) for row in rows]),
    }


def per_row_loss(model, rows):
    """Every row alone, with no padding and no mask."""
    total = count = 0
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"])[1:]
        logits = model(input_ids=ids, use_cache=False).logits[0, -ids.shape[1] : -1]
        total = total + F.cross_entropy(logits.float(), labels, reduction="sum")
        count += int((labels != -100).sum())
    return total / count


def take_gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def outcome(model, loss):
    loss.backward()
    return loss.item(), take_gradients(model)


def paths(step):
    return {name for name, state in step.optimizations.items() if state == "on"} - {"dropout", "onednn"}


def stepped(model, batch, objective=None, **options):
    """The loss, the gradients and the rewrites of one step."""
    step = wb.Step(model, objective or wb.losses.causal_lm(), **options)
    return step.backward(batch).loss, take_gradients(model), paths(step) - KERNELS - {"norm", "gate"}


def probe_of(model, batch):
    step = wb.Step(model, wb.losses.causal_lm())
    return model_context(step._engine, step._batcher, batch)


def error(got, expected):
    """The largest relative error of the loss or of any parameter's gradient."""
    assert got[1].keys() == expected[1].keys()
    floor = 1e-3 * torch.cat([grad.flatten().double() for grad in expected[1].values()]).norm()
    errors = [(got[1][name].double() - grad).norm() / max(grad.norm(), floor) for name, grad in expected[1].items()]
    return torch.tensor([abs(got[0] / expected[0] - 1), *errors]).max().item()


@contextmanager
def notices():
    """The messages of the notices given in a block, whether or not they were given before."""
    errors._said.clear()
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is wb.Notice]


@contextmanager
def shapes(model):
    """The (rows, tokens) of each pass with gradients."""
    seen = []

    def record(module, args):
        if torch.is_grad_enabled():
            seen.append(tuple(args[0].shape))

    with model.get_input_embeddings().register_forward_pre_hook(record):
        yield seen
