"""A tiny random model of any architecture, made by shrinking its default configuration."""

import re
import shutil
from copy import deepcopy
from itertools import product

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers.models.auto import modeling_auto

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<system>", "<user>", "<assistant>"]
WORDS = [f"w{number}" for number in range(40)]
CAUSAL = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3"})
_MASKED = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
_MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
ENCODERS = sorted({*_MASKED, *modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES})

_TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}> {{ turn.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
_MOST_WEIGHTS = 20_000_000
_VOCABULARY, _WIDTH, _HEADS, _LAYERS = 64, 64, 4, 2
_DEPTH = r"(num|n)_(\w+_)?(layers?|blocks)|(\w+_)?depth|(en|de)coder_layers|layers"
_SIZES = {
    r"\w*vocab_size\w*": _VOCABULARY,
    r"num_kv_shared_layers|num_nextn_predict_layers|\w*mtp\w*layers": 0,
    r"first_k_dense_replace|num_dense_layers|\w*(n|expert)_groups?|topk_group|n_?groups|n_shared_experts": 1,
    _DEPTH: _LAYERS,
    r"\w*(key_value|kv|key)_heads?|kv_n_heads": _HEADS // 2,
    r"\w*layer_(period|interval)": 2,
    r"\w*layer_offset": 1,
    r"mamba_n_heads": 2 * _HEADS,  # Its layers are twice as wide as the model.
    r"\w*heads?": _HEADS,
    r"rotary_dim": 8,
    r"qk_head_dim": 32,
    r"\w*head_(dim|size)|d_head|d_kv|kv_channels|dim_head|mamba_d_head|\w*_rank|\w*state_size|\w*d_state": 16,
    r"\w*(per_tok(en)?|top_?k|moe_k)": 2,
    r"\w*experts": 4,
    r"\w*(window|window_size|chunk_size|local_attention)": 16,  # Shorter than the sweep's rows.
    r"floor_scale|\w*n_floor|original_max_position_embeddings": 16,  # Queries are scaled from here on.
    r"\w*(intermediate|ffn|inner|d_ssm|d_ff|dff|mlp|feed_?forward|ff_dim)\w*": 2 * _WIDTH,
    r"\w*(hidden_size|hidden_dim|d_model|embd|embed|embedding_size|_dim|_width)\w*|dim": _WIDTH,
    r"\w*(position_embeddings|positions|n_ctx|seq_len|context_length)": 128,
}
"""The most that an integer of each name may be. The first pattern that matches counts."""
_TOKENS = {"pad": 0, "bos": 1, "cls": 1, "decoder_start": 1, "eos": 2, "sep": 2}
_UNSET = {"indexer_n_heads": _HEADS, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
_UNSET |= {"indexer_compress_ratio": 4, "mamba_d_head": 16}
_UNSET |= {"vocab_size": _VOCABULARY, "head_dim": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
_UNSET |= {"n_shared_experts": 1, "num_key_value_heads": _HEADS}
_VARIANTS = [{}, {"num_key_value_heads": _HEADS}, _UNSET]
"""Tried in turn. Some attention has no groups, and some defaults leave out a size that is needed."""
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}
_HYBRID = {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid", "mamba", "hybrid"]}
_HYBRID |= {"attention_hidden_size": 2 * _WIDTH, "attention_head_dim": 32, "num_key_value_heads": _HEADS}
_DOTS = {"num_key_value_heads": _HEADS, "head_dim": 32}
_SPECIAL_CASES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "encoder_cross_output_size": 2 * _WIDTH},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROTARY}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp", *["full_attention", "mlp"] * 2]}
    | {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "dots3_note": _DOTS,
    "dots3_note_text": _DOTS,
    "emu3": {"vocabulary_map": {"<image>": 63, "<|extra_200|>": 62}, "base_channels": 32, "codebook_size": 64},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1]},
    "gemma3": {"mm_tokens_per_image": 4},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 2, "L_cycles": 1, "num_hidden_layers": 4},
    "kolibri1_1": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "indexed_attention"]}
    | {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0], "index_topk": 32, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 2 * _HEADS},
    "mobilebert": {"intra_bottleneck_size": _WIDTH, "true_hidden_size": _WIDTH},
    "perceiver": {"d_latents": _WIDTH, "num_latents": 8, "num_self_attends_per_block": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "rwkv": {"rescale_every": 1},
    "t5gemma": {"is_encoder_decoder": False},
    "xlnet": {"d_head": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID | {"hybrid_layer_ids": [1, 3], "mamba_headdim": 32, "kv_channels": 16},
}
"""What the rules cannot know, for every level of the configuration that has such a key."""


def save(kind, folder, causal):
    """Write a model that transformers can load and train, with its tokenizer, or raise the reason why not."""
    head = transformers.AutoModelForMaskedLM if kind in _MASKED else transformers.AutoModelForTextEncoding
    head, errors = transformers.AutoModelForCausalLM if causal else head, []
    for stored, variant in product([None, head] if kind in _MULTIMODAL else [head], _VARIANTS):
        try:
            (model := build(kind, stored, is_decoder=causal, causal=causal, **variant)).save_pretrained(folder)
            ids = torch.randint(len(SPECIAL), len(SPECIAL + WORDS), (1, 37))
            model = (type(model) if causal else head).from_pretrained(folder).train()
            output = model(input_ids=ids, **{"use_cache": False} if causal else {})[0]
            output.sum().backward()
            if not output.isfinite().all():
                raise ArithmeticError("Its output is not finite.")
        except Exception as error:
            errors.append(error)
            shutil.rmtree(folder, ignore_errors=True)
        else:
            return _tokenizer(causal).save_pretrained(folder)
    raise errors[0]


def build(kind, head=None, **changes):
    """By default a causal model. A multimodal one has all its towers, as it is published."""
    head = head or (
        transformers.AutoModelForImageTextToText if kind in _MULTIMODAL else transformers.AutoModelForCausalLM
    )
    default = transformers.AutoConfig.for_model(kind)
    config = type(default).from_dict(_shrunk(default.to_dict(), changes | _SPECIAL_CASES.get(kind, {})))
    with torch.device("meta"):
        if (count := head.from_config(deepcopy(config)).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"It still has {count:,} weights.")
    torch.manual_seed(0)
    model = head.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():  # A bias of 0, or a gate of 0, would hide what is behind it.
        if parameter.is_floating_point() and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def _shrunk(stored, changes):
    small = {name: _value(str(name), value, changes) for name, value in stored.items()}
    if depth := next((name for name, x in stored.items() if type(x) is int and _is_depth(name, stored)), None):
        # One layer of each kind is kept, in the lists that have an entry for each.
        lists = {name: x for name, x in small.items() if isinstance(x, list | tuple) and len(x) == stored[depth]}
        kinds = [str([x[layer] for x in lists.values()]) for layer in range(stored[depth])]
        kept = sorted({kinds.index(kind) for kind in kinds})[: 2 * _LAYERS]
        kept *= _LAYERS if len(kept) == 1 else 1
        small |= {depth: len(kept)} | {name: [x[layer] for layer in kept] for name, x in lists.items()}
        if own := {int(layer): x for layer, x in (small.get("per_layer_config") or {}).items()}:
            small["per_layer_config"] = {at: own[layer] for at, layer in enumerate(kept) if layer in own}
        for name, x in small.items():
            if name not in lists and re.search("layer|idx", name) and _are_integers(x) and max(x) >= len(kept):
                small[name] = [len(kept) - 1]
    return small | {name: deepcopy(value) for name, value in changes.items() if name in small}


def _is_depth(name, stored):
    return name == "num_hidden_layers" if "num_hidden_layers" in stored else re.fullmatch(_DEPTH, str(name))


def _are_integers(value):
    return isinstance(value, list | tuple) and value and all(type(x) is int for x in value)


def _value(name, value, changes):
    if isinstance(value, dict):
        return _shrunk(value, changes)
    if token := re.fullmatch(r"(\w+?)_(token_id|token_index|index)", name):
        return _TOKENS.get(token[1], min(value, _VOCABULARY - 1) if type(value) is int else value)
    if name in ("initializer_range", "init_std") and value:
        return 0.1
    if type(value) is float and re.search("drop|jitter", name):
        return 0.0
    if name == "output_router_logits":
        return False
    if _are_integers(value):
        return [_value(name, x, changes) for x in value] if "layers" not in name else value
    if type(value) is int:
        return min(value, next((most for pattern, most in _SIZES.items() if re.fullmatch(pattern, name)), value))
    return value


def _tokenizer(causal):
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(SPECIAL + WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(SPECIAL)
    if not causal:
        core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    names = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], SPECIAL, strict=False))
    template = _TEMPLATE if causal else None
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)
