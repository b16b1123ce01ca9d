"""The tokens of `embed` are those of the model's own preprocessing."""

import random

import pytest
import tiny
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer

from wholebatch.models.shortening import shortened
from wholebatch.models.text_tokenizer import TextTokenizer

GENERATOR = random.Random(0)
TEXTS = [tiny.text(GENERATOR) for _ in range(300)] + [" W1\tw2 ", "w3 </s> <pad> w4", "é", "https://w5.png"]
TEXTS += ["w1 w2 " * 900, "w1" + " " * 3000 + "w2 " * 2000, "w" * 3000 + " w3"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"


class Rewriting(Transformer):
    def preprocess(self, inputs, **options):
        return super().preprocess([text.replace("é", "w7") for text in inputs], **options)


def left_padding(model):
    model.tokenizer.padding_side, model.tokenizer.pad_token = "left", "</s>"


CASES = {  # How the tokenizer is made, what is then done to the model, and whether the texts go straight to Rust.
    "plain": ({}, lambda model: None, True),
    "types": ({"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}, lambda model: None, True),
    "prompt": ({}, lambda model: model.prompts.update(query="w1 w2 "), True),
    "query length": ({}, lambda model: setattr(model[0], "query_length", 5), True),
    "left": ({}, left_padding, True),
    "split": ({"split_special_tokens": True}, lambda model: None, True),
    "options": ({}, lambda model: model[0].processing_kwargs.update(text={"add_special_tokens": False}), False),
    "own code": ({}, lambda model: setattr(model[0], "__class__", Rewriting), False),
    "template": ({"chat_template": TEMPLATE}, lambda model: None, False),
    "python": ({}, lambda model: setattr(model[0], "processor", ByT5Tokenizer()), False),
}


@pytest.mark.parametrize("case", CASES)
def test_a_pass_has_the_features_that_the_model_makes_of_its_texts(tmp_path, monkeypatch, case):
    options, change, direct = CASES[case]
    model = SentenceTransformer(tiny.model(tmp_path, words=tiny.tokenizer(**options)), device="cpu")
    change(model)
    model.max_seq_length, preprocess, sizes = 10, model.preprocess, []
    monkeypatch.setattr(
        model, "preprocess", lambda texts, **rest: sizes.append(len(texts)) or preprocess(texts, **rest)
    )
    tokenizer = TextTokenizer(model)
    for task in ("query", "document"):
        rows = tokenizer.tokenise(TEXTS, task).rows()
        for some in (rows.examples, [0], [3, 299, 302]):
            expected = preprocess([TEXTS[row] for row in some], prompt=model.prompts[task] or None, task=task)
            found = rows.collate(some)
            assert found.keys() == {*expected, "task"} and found["task"] == task
            for name, value in expected.items():
                if isinstance(value, torch.Tensor):
                    torch.testing.assert_close(found[name], value, rtol=0, atol=0)
                else:
                    assert found[name] == value
            assert [rows.length(row) for row in some] == expected["attention_mask"].sum(1).tolist()
    assert (max(sizes) <= 2) == direct


def test_counting_cut_texts_leaves_the_limit_as_it_was(tmp_path):
    model = SentenceTransformer(tiny.model(tmp_path), device="cpu")
    model.max_seq_length, tokenizer = 10, TextTokenizer(model)
    assert tokenizer.count_cut(TEXTS, "query") == sum(len(text.split()) + 2 > 10 for text in TEXTS)
    assert max(tokenizer.tokenise(TEXTS, "query").lengths) == 10


def test_the_tokenizer_gets_only_the_beginning_of_a_long_text(tmp_path, monkeypatch):
    model = SentenceTransformer(tiny.model(tmp_path), device="cpu")
    sizes = []
    for name in ("_encode", "_preprocess"):
        own = getattr(TextTokenizer, name)
        monkeypatch.setattr(
            TextTokenizer, name, lambda self, x, *rest, own=own: sizes.extend(map(len, x)) or own(self, x, *rest)
        )
    assert TextTokenizer(model).count_cut(["w1 w2 " * 100_000], "query") == 1
    assert max(sizes) < 5000


@pytest.mark.parametrize("kind", ["BPE", "WordPiece", "Unigram"])
@pytest.mark.parametrize("splitter", [pre_tokenizers.Whitespace(), pre_tokenizers.Metaspace(split=False)])
def test_a_shortened_text_has_the_tokens_of_the_whole(kind, splitter):
    generator = random.Random(0)
    alphabets = ["ab ", "abcdefgh", "abcdefgh  \n", "a" * 50 + "b", "ab" + " " * 200]
    texts = ["".join(generator.choices(x, k=generator.randint(1000, 6000))) for x in alphabets for _ in range(4)]
    core = Tokenizer(getattr(models, kind)())
    core.pre_tokenizer = splitter
    options = {"vocab_size": 200, "special_tokens": ["[UNK]"], "show_progress": False}
    trainer = getattr(trainers, f"{kind.replace('BPE', 'Bpe')}Trainer")(**options)
    core.train_from_iterator([text[:80] + " x" for text in texts], trainer)
    core.enable_truncation(24)

    def tokens(some):
        return [encoding.ids for encoding in core.encode_batch(some)]

    found = shortened(texts, tokens, 24)
    assert tokens(found) == tokens(texts)
