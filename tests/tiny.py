"""Tiny Hugging Face models on disk, and the command line run on them."""

import json
import os
import random
import subprocess
import sys

import ranks
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from wholebatch import cli

WORDS = [f"w{number}" for number in range(40)]
SPECIAL = ["<pad>", "<unk>", "<s>", "</s>"]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def tokenizer(template="<s> $A </s>", **options):
    vocabulary = {word: index for index, word in enumerate(SPECIAL + WORDS)}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 2), ("</s>", 3)])
    names = dict(zip(["pad_token", "unk_token", "bos_token", "eos_token"], SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=core, **names | options)


def model(folder, kind="bert", head=AutoModel, words=None, **options):
    """Save a random model of that architecture with its tokenizer, and return the folder's name."""
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "vocab_size": len(SPECIAL + WORDS)}
    config = AutoConfig.for_model(
        kind, **SIZES | ids | {"max_position_embeddings": 64, "initializer_range": 0.2} | options
    )
    head.from_config(config).save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return str(folder)


def text(generator: random.Random, most=12):
    return " ".join(generator.choices(WORDS, k=generator.randint(1, most)))


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def overridden(*arguments):
    """The words of a command line, in which a flag replaces an earlier one of its name."""
    groups, name = {"": []}, ""
    for word in map(str, arguments):
        if word.startswith("--"):
            groups[name := word.partition("=")[0].replace("--no-", "--")] = []
        groups[name].append(word)
    return [word for words in groups.values() for word in words]


def command(*arguments, world=1):
    """The exit code of `wholebatch ARGUMENTS`: in this process, or on forked ranks as under torchrun."""
    if world > 1:
        codes = ranks.run(world, command, *arguments)
        assert codes == codes[:1] * world
        return codes[0]
    os.environ.pop("LOCAL_RANK", None)  # Every rank reports an error at once.
    try:
        cli.main(overridden(*arguments))
    except SystemExit as stop:
        return stop.code


def start(*arguments, **options):
    """`wholebatch ARGUMENTS` as a process of its own, with all its output in `stdout`. It takes seconds to start."""
    words = [sys.executable, "-m", "wholebatch", *overridden(*arguments)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
