"""Every chat template that TRL ships, on several kinds of conversation, against the definition of a target.

`python tests/templates.py` prints the counts, and with `-v` each refusal.
"""

import itertools
import re
import sys
import warnings
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from wholebatch.data.chat.formats import read_row
from wholebatch.data.chat.targets import ChatTokenizer
from wholebatch.data.tables import BadRow, Cells

FILES = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "TOOL", "parameters": SCHEMA}}]


def user(number):
    return {"role": "user", "content": f"ASKED{number}?"}


def answer(number, **more):
    return {"role": "assistant", "content": f"SAID{number}.", **more}


def call(*numbers, content="", **more):
    functions = ({"name": "tide", "arguments": {"port": f"PORT{n}"}} for n in numbers)
    calls = [{"type": "function", "function": x, "id": f"call0000{n}"} for n, x in zip(numbers, functions, strict=True)]
    return {"role": "assistant", "content": content, "tool_calls": calls, **more}


def result(number):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call0000{number}", "content": f"RESULT{number}"}


KINDS = {
    "one turn": [user(1), answer(1)],
    "several turns": [{"role": "system", "content": "RULES"}, user(1), answer(1), user(2), answer(2)],
    "weights": [user(1), answer(1, weight=0), user(2), answer(2), user(3), answer(3, weight=0)],
    "reasoning in a key": [user(1), answer(1), user(2), answer(2, reasoning_content="THOUGHT2")],
    "reasoning in tags": [user(1), answer(1, content="<think>\nTHOUGHT1\n</think>\n\nSAID1.")],
    "a call with an empty result": [user(1), call(1), result(1) | {"content": ""}, answer(1), user(2), answer(2)],
    "a tool call": [user(1), call(1), result(1), answer(1), user(2), answer(2)],
    "a call as the last turn": [user(1), call(1), result(1), call(2)],
    "parallel calls": [user(1), call(1, 2), result(1), result(2), answer(1)],
    "a call with text": [user(1), call(1, content="SAID0."), result(1), answer(1)],
    "a call and weights": [user(1), call(1), result(1), answer(1, weight=0)],
}
WORD = re.compile(r"(?:ASKED|SAID|THOUGHT|PORT|RESULT)\d|RULES|TOOL\b")


def tokenizer_for(file):
    """A token for each byte, and for each control word that the template spells."""
    source = file.read_text()
    words = re.findall(r"<\|[\w/ ]+\|?>|<\w+\|>|<｜[^<>]+｜>|</?[a-z_]+>|\[/?[A-Z_]{3,}\]", source)
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *words])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source)


def encoded(chats, tokenizer, messages, tools):
    """The row's text, and the start and the text of each run of targets."""
    row = {"messages": messages, "tools": tools}
    [tokens] = chats.encode([chats.render(read_row(Cells(row, {name: name for name in row})))])
    text, runs = "", []
    for is_target, run in itertools.groupby(zip(*tokens[:2], strict=True), lambda pair: pair[1] != -100):
        words = tokenizer.decode([token for token, _ in run])
        runs += [(len(text), words)] * is_target
        text += words
    return text, runs


def renderings(tokenizer, messages, tools, **options):
    """What transformers makes of the turns, in each of the ways in which templates take them."""
    for switches, parts, texts in itertools.product(SWITCHES, [False, True], [False, True]):
        turns = [{key: value for key, value in turn.items() if key != "weight"} for turn in messages]
        for turn in turns:
            turn["content"] = [{"type": "text", "text": turn["content"]}] if parts else turn["content"]
            if texts and "tool_calls" in turn:
                as_text = lambda f: f | {"arguments": str(f["arguments"]).replace("'", '"')}  # noqa: E731
                turn["tool_calls"] = [x | {"function": as_text(x["function"])} for x in turn["tool_calls"]]
        try:
            yield tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, **switches, **options)
        except Exception:
            continue


SWITCHES = [{}, *({name: value} for name in ("enable_thinking", "thinking") for value in (False, True))]


def ways(messages):
    """The turns, and the same with the system prompt in the first user turn."""
    yield messages
    if messages[0]["role"] == "system":
        yield [messages[1] | {"content": f"RULES\n\n{messages[1]['content']}"}, *messages[2:]]


def check(chats, tokenizer, messages):
    """Raise `BadRow` if the row is refused, and `AssertionError` if it is wrong."""
    tools = TOOLS if any("tool_calls" in turn for turn in messages) else None
    text, runs = encoded(chats, tokenizer, messages, tools)
    trained = [i for i, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)]
    assert set(WORD.findall(str([messages, tools]))) - {"SAID0"} <= set(WORD.findall(text)), "a text is lost"
    assert len(runs) == len(trained), "not one run of targets for each answer"
    for index, (start, words) in zip(trained, runs, strict=True):
        own = set(WORD.findall(str(messages[index])))
        assert set(WORD.findall(words)) == own.intersection(WORD.findall(text)), "other words than the answer's"
        # As the last turn, an answer follows the generation prompt exactly.
        alone, [*_, (begin, last)] = encoded(chats, tokenizer, messages[: index + 1], tools)
        prompts = itertools.chain.from_iterable(
            renderings(tokenizer, turns, tools, add_generation_prompt=True) for turns in ways(messages[:index])
        )
        assert alone[:begin] in prompts, "the targets do not start at the end of the generation prompt"
        assert set(WORD.findall(last)) == own, "the last answer is not whole"
        assert not WORD.search(alone[begin + len(last) :]) and len(alone[begin + len(last) :]) < 50, "it ends early"
        assert re.search(r"[>\]]\Z", words) and re.search(r"[>\]]\Z", last), "it ends with no token"
        # In history, the turn has the same opening, of which the template may leave out the end.
        opening = WORD.split(text[:start])[-1]
        assert WORD.split(alone[:begin])[-1].startswith(opening) or "THOUGHT" in text, "the targets start late"
        assert "assistant" not in words.lower() or "assistant" in last.lower(), "the targets start early"


def outcomes(file):
    tokenizer = tokenizer_for(file)
    chats = ChatTokenizer(tokenizer, max_length=10**6)
    for kind, messages in KINDS.items():
        try:
            check(chats, tokenizer, messages)
        except BadRow as why:
            yield kind, "refused", str(why)
        except AssertionError as why:
            yield kind, "wrong", str(why)
        else:
            yield kind, "right", ""


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    counts = Counter()
    for file in FILES:
        for kind, outcome, why in outcomes(file):
            counts[kind, outcome] += 1
            if outcome == "wrong" or (why and "-v" in sys.argv):
                print(f"{file.stem}: {kind}: {outcome}: {why}")
    print(f"{len(FILES)} templates\n\n| Conversation | Right | Refused | Wrong |\n| --- | --- | --- | --- |")
    for kind in KINDS:
        print(f"| {kind.capitalize()} |", *(f"{counts[kind, x]} |" for x in ("right", "refused", "wrong")))
