"""Conversations, tiny chat models on disk, and the tokens that a conversation must become."""

import language_models
import tiny
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

ROLES = ["<system>", "<user>", "<assistant>"]
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<end>", *ROLES]
IDS = {word: index for index, word in enumerate([*SPECIAL, *tiny.WORDS, *"ABCD", "A.", "B.", "C.", "D.", "Answer:"])}
TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}> {{ turn.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def model(folder, kind="llama", template=TEMPLATE, **changes):
    """Save a random model whose turns end with another token than its texts, and return the folder's name."""
    core = Tokenizer(models.WordLevel(IDS, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    language_models.build(kind, **changes).save_pretrained(folder)
    return str(folder)


def conversations(generator, count):
    """Of one or two exchanges, in at most 36 tokens."""
    turns = (["user", "assistant"] * generator.randint(1, 2) for _ in range(count))
    return [{"messages": [{"role": role, "content": tiny.text(generator, 7)} for role in roles]} for roles in turns]


def tokens(row, prompt=False, limit=None):
    ids, labels = [], []
    for turn in row["messages"]:
        role, *said = [IDS[word] for word in f"<{turn['role']}> {turn['content']} <end>".split()]
        ids += [role, *said]
        labels += [-100, *(said if turn["role"] == "assistant" else [-100] * len(said))]
    return {"input_ids": ids[:limit], "labels": (ids if prompt else labels)[:limit]}
