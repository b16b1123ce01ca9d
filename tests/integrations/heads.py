"""Tiny models with the stock heads, and rows of uneven length for each."""

import random

import language_models
import torch
import transformers as hf
from integrations import kit

_T5 = {"vocab_size": 64, "d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
_BART = {"vocab_size": 64, "d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
WIDTH = 12


def build(name, kind, **changes):
    return language_models.build(name, kind, num_hidden_layers=1, **changes).double()


def llama():
    return build("llama", hf.AutoModelForCausalLM)


def classifier(**changes):
    return build("bert", hf.AutoModelForSequenceClassification, **{"num_labels": 3} | changes)


def t5():
    torch.manual_seed(0)
    return hf.T5ForConditionalGeneration(hf.T5Config(**_T5, decoder_start_token_id=0)).double()


def bart_decoder():
    torch.manual_seed(0)
    return hf.BartForCausalLM(hf.BartConfig(**_BART, dropout=0.0)).double()


def _some(generator, labels):
    """At least the last one is a target."""
    return [generator.choice([label, -100]) for label in labels[:-1]] + labels[-1:]


def _span(generator, ids):
    # The end of some answers is cut off, so the two terms have different counts.
    end = generator.choice([len(ids) - 1, len(ids) - 1, WIDTH + 5])
    return {"start_positions": generator.randrange(len(ids)), "end_positions": end}


TARGETS = {
    "words": lambda generator, ids: {"labels": _some(generator, ids)},
    "tags": lambda generator, ids: {"labels": _some(generator, [token % 2 for token in ids])},
    "text": lambda generator, ids: {"labels": ids[: generator.randint(1, len(ids))]},
    "class": lambda generator, ids: {"labels": generator.randrange(3)},
    "number": lambda generator, ids: {"labels": generator.random()},
    "span": _span,
}

HEADS = {
    "causal": (llama, "words"),
    "unshifted causal": (bart_decoder, "words"),
    "experts": (lambda: build("mixtral", hf.AutoModelForCausalLM, experts_implementation="eager"), "words"),
    "lora": (lambda: language_models.adapt(llama()), "words"),
    "masked": (lambda: build("bert", hf.AutoModelForMaskedLM), "words"),
    "sequence to sequence": (t5, "text"),
    "classification": (classifier, "class"),
    "decoder classification": (lambda: build("llama", hf.AutoModelForSequenceClassification, num_labels=3), "class"),
    "regression": (lambda: classifier(num_labels=1), "number"),
    "tokens": (lambda: build("bert", hf.AutoModelForTokenClassification), "tags"),
    "question answering": (lambda: build("bert", hf.AutoModelForQuestionAnswering), "span"),
}

# Forked ranks would each import these.
_LOADED = [hf.BartForCausalLM, hf.BertModel, hf.LlamaModel, hf.MixtralModel, hf.T5Model, hf.Trainer]


def rows(target, count=kit.ROWS):
    generator = random.Random(1)
    texts = [[generator.randrange(3, 64) for _ in range(generator.randint(2, WIDTH))] for _ in range(count)]
    return [{"input_ids": ids, **TARGETS[target](generator, ids)} for ids in texts]


def collate(rows):
    def column(values, filler):
        if not isinstance(values[0], list):
            return torch.tensor(values, dtype=torch.float64 if isinstance(values[0], float) else None)
        width = max(map(len, values))
        return torch.tensor([value + [filler] * (width - len(value)) for value in values])

    batch = {key: column([row[key] for row in rows], -100 if key == "labels" else 0) for key in rows[0]}
    return batch | {"attention_mask": (batch["input_ids"] != 0).long()}


def loss(model, rows):
    return model(**collate(rows)).loss
