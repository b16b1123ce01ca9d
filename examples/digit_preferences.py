"""Teach a tiny random CLIP model which of two handwritten digits a caption asks for. It downloads nothing.

    python examples/digit_preferences.py runs/digits

The images are scikit-learn's digits. Those in the evaluation pairs are in no training pair.
"""

import csv
import random
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image
from sklearn.datasets import load_digits
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from wholebatch import cli

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def write_pairs(path, digits, count, generator):
    """`digits` maps image files to what they show. One pair in ten is a tie: both images show the digit."""
    files = [[file for file, digit in digits.items() if digit == wanted] for wanted in range(10)]
    with path.open("w", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(["caption", "image_0", "image_1", "label_0", "label_1"])
        for _ in range(count):
            wanted, other = generator.randrange(10), generator.randrange(10)
            shown = generator.sample([wanted, other], 2)
            label = [(digit == wanted) / shown.count(wanted) for digit in shown]
            writer.writerow([f"a handwritten {NAMES[wanted]}", *(generator.choice(files[d]) for d in shown), *label])


def write_data(folder):
    (folder / "images").mkdir(parents=True, exist_ok=True)
    digits, generator, splits = load_digits(), random.Random(0), {"train": {}, "test": {}}
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        file = f"images/{number}.png"
        Image.fromarray((255 - pixels * 255 / 16).astype("uint8")).save(folder / file)
        splits["train" if generator.random() < 0.8 else "test"][file] = digit
    write_pairs(folder / "train.csv", splits["train"], 2560, generator)
    write_pairs(folder / "test.csv", splits["test"], 500, generator)


def write_model(folder):
    words = ["<pad>", "a", "handwritten", *NAMES, "<unk>", "</s>"]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", len(words) - 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")
    resizer = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    transformers.CLIPProcessor(resizer, tokenizer).save_pretrained(folder)

    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    text = {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": len(words) - 1}
    config = transformers.CLIPConfig(
        text_config=sizes | text | {"max_position_embeddings": 8},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        projection_dim=32,
        logit_scale_init_value=1.5,
    )
    torch.manual_seed(0)
    transformers.CLIPModel(config).save_pretrained(folder)


def main(folder):
    write_data(folder)
    write_model(folder / "random")
    places = {"model": "random", "data": "train.csv", "eval-data": "test.csv", "out": "run"}
    flags = ["--batch-size=64", "--epochs=2", "--lr=3e-3", "--warmup=10", "--eval-every=40"]
    cli.main(["prefer", *(f"--{name}={folder / place}" for name, place in places.items()), *flags])


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/digits"))
