"""Random-init models and made-up text, for runs that download nothing."""

import json
import random

import torch

WORDS = [f"w{number}" for number in range(500)]
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def _tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["[PAD]", "[UNK]", "[SEP]", "system", "user", "assistant", *WORDS]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[SEP]"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **special)


def model(folder, kind, width, layers, *, vocabulary=512, tokenizer=None):
    """A BERT or a Llama with the usual proportions."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer) if tokenizer else _tokenizer()
    shape = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": 4 * width}
    shape |= {"vocab_size": max(vocabulary, len(tokenizer)), "num_attention_heads": max(2, width // 64)}
    if kind == "llama":
        shape |= {"num_key_value_heads": shape["num_attention_heads"] // 2, "tie_word_embeddings": True}
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM if kind == "llama" else transformers.AutoModel
    auto.from_config(transformers.AutoConfig.for_model(kind, **shape)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def transcripts(file, tasks, answers):
    """Conversations of short turns behind one system prompt, four for each task."""
    generator = random.Random(0)

    def turn(role):
        return {"role": role, "content": " ".join(generator.choices(WORDS, k=6))}

    system, roles = turn("system"), ["user", "assistant"] * answers
    rows = ({"task": n // 4, "reward": n % 2, "messages": [system, *map(turn, roles)]} for n in range(4 * tasks))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def preferences(file, rows):
    generator, keys = random.Random(0), ("prompt", "chosen", "rejected")
    pairs = ({key: " ".join(generator.choices(WORDS, k=generator.randint(3, 9))) for key in keys} for _ in range(rows))
    file.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return file


def rollouts(file, prompts):
    generator = random.Random(0)
    texts = [" ".join(generator.choices(WORDS, k=generator.randint(3, 9))) for _ in range(4 * prompts)]
    rows = ({"prompt": texts[n // 4], "completion": text, "reward": n % 2} for n, text in enumerate(texts))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def data(file, rows, question, answer, spreads=(0.6, 0.6)):
    """Texts with log-normal lengths around these medians. `spreads` are the deviations of their logarithms."""
    generator = random.Random(0)

    def text(median, spread):
        return " ".join(generator.choices(WORDS, k=2 + int(median * min(4, generator.lognormvariate(0, spread)))))

    pairs = ({"question": text(question, spreads[0]), "answer": text(answer, spreads[1])} for _ in range(rows))
    file.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return file
