"""The layouts of chosen and rejected answers."""

import json

import chats
import pytest
import tiny
from language_models import notices
from transformers import AutoTokenizer

from wholebatch.data.chat.batches import sequences
from wholebatch.data.chat.dataset import tokenise
from wholebatch.data.chat.preferences import detect_pairs
from wholebatch.data.tables import read_table
from wholebatch.errors import InputError


def turns(*texts, first=0):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts, first)]


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """Each sequence of the rows, with a star after each target."""
    folder = tmp_path_factory.mktemp("pairs")
    tokenizer = AutoTokenizer.from_pretrained(chats.model(folder / "model"))

    def show(*rows, columns=None, **options):
        table = read_table(tiny.write(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows), columns=columns)
        data = tokenise(table, tokenizer, **{"max_length": 99, "reader": detect_pairs} | options)
        found = (zip(*x.values(), strict=True) for row in data.dataset for x in sequences(row))
        return [" ".join(tokenizer.decode(token) + "*" * bool(label != -100) for token, label in x) for x in found]

    return show


SHORT, LONG = "<user> w1 <end>", "<user> w1 <end> <assistant> w2 <end> <user> w3 <end>"
HISTORY, HH = turns("w1", "w2", "w3"), "\n\nHuman: w1\n\nAssistant: w2\n\nHuman: w3\n\nAssistant:"
TEXTS = {"chosen": "w8", "rejected": "w9"}
WHOLE = {side: turns("w1", "w2", "w3", text) for side, text in TEXTS.items()}


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "w1"} | TEXTS, SHORT),
        ({"instruction": "w1", "chosen_response": "w8", "rejected_response": "w9"}, SHORT),
        ({"Question": "w1", "response_j": "w8", "response_k": "w9", "label": 0}, SHORT),
        ({"system": "w0", "question": "w1"} | TEXTS, f"<system> w0 <end> {SHORT}"),
        ({"instruction": "w1", "input": "w2"} | TEXTS, "<user> w1 w2 <end>"),
        ({"prompt": HISTORY} | TEXTS, LONG),
        ({"prompt": HISTORY} | {side: turns(text, first=1) for side, text in TEXTS.items()}, LONG),
        ({"conversations": HISTORY} | {side: {"from": "gpt", "value": text} for side, text in TEXTS.items()}, LONG),
        ({"instruction": "w3", "history": [["w1", "w2"]]} | TEXTS, LONG),
        ({"system": "w0", "instruction": "w3", "history": [["w1", "w2"]]} | TEXTS, f"<system> w0 <end> {LONG}"),
        (WHOLE, LONG),
        ({side: json.dumps(x) for side, x in WHOLE.items()}, LONG),
        ({"prompt": "w1", "messages": WHOLE["chosen"]} | WHOLE, LONG),
        ({"prompt": HISTORY} | WHOLE, LONG),
        ({side: f"{HH} {text}" for side, text in TEXTS.items()}, LONG),
        ({"prompt": HH, "chosen": " w8", "rejected": " w9"}, LONG),
    ],
)
def test_only_the_answers_are_targets(shown, row, prompt):
    assert shown(row) == [f"{prompt} <assistant> {answer}* <end>*" for answer in ("w8", "w9")]


def test_an_answer_runs_from_the_first_turn_that_differs(shown):
    assert shown({"chosen": turns("w1", "w8", "w3", "w4"), "rejected": turns("w1", "w9")}) == [
        f"{SHORT} <assistant> w8* <end>* <user> w3 <end> <assistant> w4* <end>*",
        f"{SHORT} <assistant> w9* <end>*",
    ]


def test_pairs_that_teach_nothing_stay_without_targets_and_are_counted(shown):
    good, equal = {"prompt": "w1"} | TEXTS, dict.fromkeys(TEXTS, turns("w1", "w2"))
    with notices() as said:
        found = shown(good, equal, WHOLE, good | {"chosen": "w5 w5 w8", "rejected": "w5 w5 w9"}, max_length=6)
    assert ["*" in text for text in found] == [True] * 2 + [False] * 6
    assert any("2 of 4 rows" in x and "two equal answers" in x and "line 2" in x for x in said)
    assert any("1 of 4 rows" in x and "no target in one answer" in x and "line 3" in x for x in said)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "w1", "chosen": "w8"}, "line 2: 'rejected' is empty"),
        ({"prompt": "w1", "chosen": " ", "rejected": "w9"}, "line 2: 'chosen' is empty"),
        (TEXTS, "line 2: the row has no prompt"),
        ({"chosen": turns("w1", "w8"), "rejected": turns("w1")}, "line 2: 'rejected' has no answer"),
        ({"chosen": turns("w1", "w8"), "rejected": turns("w2", "w9")}, "line 2: .* different prompts"),
        ({"prompt": turns("w5")} | WHOLE, "line 2: .* begins otherwise"),
        ({"prompt": "w1", "images": ["a.png"]} | TEXTS, "line 2: 'images' changes"),
    ],
)
def test_a_bad_row_names_its_line(shown, row, message):
    with pytest.raises(InputError, match=message):
        shown({"prompt": "w1"} | TEXTS, row)


@pytest.mark.parametrize("row", [{"prompt": "w1"} | TEXTS, {"messages": WHOLE["chosen"]} | WHOLE])
def test_sft_points_to_dpo(row, tmp_path):
    with pytest.raises(InputError, match="`wholebatch dpo`"):
        tokenise(read_table(tiny.write(tmp_path / "rows.jsonl", [row])), tiny.tokenizer(), max_length=99)
