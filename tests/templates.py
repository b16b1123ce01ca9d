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

from wholebatch.data.chat.batches import sequences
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


def reasoned(turn, number):
    return turn(number, reasoning_content=f"THOUGHT{number}")


KINDS = {
    "one turn": [user(1), answer(1)],
    "several turns": [{"role": "system", "content": "RULES"}, user(1), answer(1), user(2), answer(2)],
    "weights": [user(1), answer(1, weight=0), user(2), answer(2), user(3), answer(3, weight=0)],
    "reasoning in a key": [user(1), answer(1), user(2), answer(2, reasoning_content="THOUGHT2")],
    "reasoning in every answer": [user(1), reasoned(answer, 1), user(2), reasoned(answer, 2)],
    "reasoning in tags": [user(1), answer(1, content="<think>\nTHOUGHT1\n</think>\n\nSAID1.")],
    "a call with an empty result": [user(1), call(1), result(1) | {"content": ""}, answer(1), user(2), answer(2)],
    "a tool call": [user(1), call(1), result(1), answer(1), user(2), answer(2)],
    "a call as the last turn": [user(1), call(1), result(1), call(2)],
    "parallel calls": [user(1), call(1, 2), result(1), result(2), answer(1)],
    "a call with text": [user(1), call(1, content="SAID0."), result(1), answer(1)],
    "calls with reasoning": [user(1), reasoned(call, 1), result(1), reasoned(answer, 2), user(2), reasoned(answer, 3)],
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
    """The text of each of the row's sequences, and each run of targets with the text before it."""
    row = {"messages": messages, "tools": tools}
    [tokens] = chats.encode([chats.render(read_row(Cells(row, {name: name for name in row})))])
    texts, runs = [], []
    for one in sequences(tokens._asdict()):
        texts.append("")
        for is_target, run in itertools.groupby(zip(*one.values(), strict=True), lambda pair: pair[1] != -100):
            words = tokenizer.decode([token for token, _ in run])
            runs += [(texts[-1], words)] if is_target else []
            texts[-1] += words
    return texts, runs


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
    """The turns, with their reasoning in each place that templates read, and with the system prompt in a user turn."""
    yield messages
    for key in ("thinking", "reasoning") if "THOUGHT" in str(messages) else ():
        yield [{key if name == "reasoning_content" else name: x for name, x in turn.items()} for turn in messages]
    if "THOUGHT" in str(messages):
        yield list(map(with_tags, messages))
    if messages[0]["role"] == "system":
        yield [messages[1] | {"content": f"RULES\n\n{messages[1]['content']}"}, *messages[2:]]


def with_tags(turn):
    thought = (turn := dict(turn)).pop("reasoning_content", None)
    return turn | {"content": f"<think>\n{thought}\n</think>\n\n{turn['content']}"} if thought else turn


def check(chats, tokenizer, messages):
    """Raise `BadRow` if the row is refused, and `AssertionError` if it is wrong."""
    tools = TOOLS if any("tool_calls" in turn for turn in messages) else None
    texts, runs = encoded(chats, tokenizer, messages, tools)
    trained = [i for i, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)]
    assert set(WORD.findall(str([messages[: trained[-1]], tools]))) <= set(WORD.findall(str(texts))), "a text is lost"
    assert len(runs) == len(trained), "not one run of targets for each answer"
    for index, (prompt, words) in zip(trained, runs, strict=True):
        prompts = itertools.chain.from_iterable(
            renderings(tokenizer, turns, tools, add_generation_prompt=True) for turns in ways(messages[:index])
        )
        assert prompt in prompts, "the targets do not follow the generation prompt"
        assert set(WORD.findall(words)) == set(WORD.findall(str(messages[index]))), "other words than the answer's"
        assert re.search(r"[>\]]\Z", words), "it ends with no token"
        [*_, alone], [*_, last] = encoded(chats, tokenizer, messages[: index + 1], tools)
        if "THOUGHT" in words or "THOUGHT" not in str(messages):  # Reasoning in a later answer may switch the template.
            assert last == (prompt, words), "it is written otherwise as the last turn"
        assert not WORD.search(rest := alone[len("".join(last)) :]) and len(rest) < 50, "it ends early"
    for text, following in itertools.pairwise(texts):
        assert not following.startswith(text), "a sequence is needless"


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
