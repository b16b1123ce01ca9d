"""Under the chat templates that TRL ships, the targets follow the generation prompt. `tests/templates.py` has all."""

import pytest
import templates
import tiny
from templates import KINDS, answer, call, result, user

from wholebatch.data.chat.dataset import tokenise
from wholebatch.data.chat.formats import Chat
from wholebatch.data.chat.targets import ChatTokenizer
from wholebatch.data.tables import read_table

pytestmark = pytest.mark.filterwarnings("ignore::wholebatch.errors.Notice")

CALLS = [kind for kind in KINDS if "call" in kind]
KEYED = [kind for kind, messages in KINDS.items() if "reasoning_content" in str(messages)]
REFUSED = {
    "cohere2": [*CALLS, *KEYED],
    "deepseek_r1_distill": CALLS,
    "deepseek_r1_distill_v2": CALLS,
    "gemma4_v10": ["a call with text"],
    "glm5": [],
    "gptoss": ["parallel calls"],
    "inkling": [],
    "llama3_1": [*KEYED, "parallel calls", "a call with text"],
    "mistral_nemo": [*KEYED, "a call with text"],
    "muse_spark": [],
    "olmo3_instruct": KEYED,
    "qwen3": [],
    "qwen3_5_think": [],
    "smolvlm": [*CALLS, *KEYED],
}


def file(name):
    return templates.FILES[0].with_name(f"{name}.jinja")


@pytest.mark.parametrize("name", REFUSED)
def test_each_conversation_is_right_unless_the_template_cannot_write_it(name):
    outcomes = {kind: why if x == "wrong" else x for kind, x, why in templates.outcomes(file(name))}
    assert outcomes == {kind: "refused" if kind in REFUSED[name] else "right" for kind in KINDS}


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("deepseek_r1_distill", "reasoning in tags", "THOUGHT1\n</think>\n\nSAID1.<\uff5cend▁of▁sentence\uff5c>"),
        ("gptoss", "one turn", "<|channel|>final<|message|>SAID1.<|return|>"),
        ("olmo3_instruct", "a call and weights", '<function_calls>tide(port="PORT1")</function_calls></s>'),
        ("glm5", "one turn", "SAID1.<|user|>"),
        ("cohere2", "one turn", "SAID1.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("phi3", "one turn", "SAID1.<|end|>"),
    ],
)
def test_the_targets(name, kind, expected):
    tokenizer = templates.tokenizer_for(file(name))
    _, runs = templates.encoded(ChatTokenizer(tokenizer, max_length=10**6), tokenizer, KINDS[kind], None)
    assert [words for _, words in runs] == [expected]


def written(name, messages, tools=None, added=()):
    tokenizer = templates.tokenizer_for(file(name))
    tokenizer.add_tokens(list(added))
    return templates.encoded(ChatTokenizer(tokenizer, max_length=10**6), tokenizer, messages, tools)


def test_results_stand_in_the_order_of_their_calls():
    swapped = [user(1), call(1, 2), result(2), result(1), answer(1)]
    assert written("qwen3", swapped) == written("qwen3", KINDS["parallel calls"])


@pytest.mark.parametrize("name", ["gemma4_v10", "mistral_nemo", "muse_spark"])
def test_calls_without_ids_and_bare_schemas_are_written_as_complete_ones(name):
    calls = [{"name": function, "arguments": {}} for function in ("tide", "stock")]
    results = [{"role": "tool", "content": {"level": level}} for level in (1, 2)]
    ids = ["call00000", "call00001"]
    bare = [user(1), answer(0, content=None, tool_calls=calls), *results, answer(1)]
    complete = [
        user(1),
        answer(0, content=None, tool_calls=[{"function": x, "id": at} for x, at in zip(calls, ids, strict=True)]),
        *({"role": "tool", "content": f'{{"level": {n}}}', "tool_call_id": at} for n, at in enumerate(ids, 1)),
        answer(1),
    ]
    assert written(name, bare) == written(name, complete)
    assert "TOOL" in written(name, bare, [templates.TOOLS[0]["function"]])[0][-1]


def test_an_empty_answer_in_history_has_its_end():
    _, runs = written("gptoss", [user(1), answer(1, content=""), user(2), answer(2)])
    assert runs[0][1] == "<|channel|>final<|message|><|return|>"


def test_no_token_straddles_the_prompt_and_the_answer_if_the_template_has_a_mode_without():
    _, [(prompt, words)] = written("qwen3_5_think", KINDS["one turn"], added=["\n\n"])
    assert prompt.endswith("<think>\n\n</think>\n\n") and words == "SAID1.<|im_end|>"


def test_reasoning_is_written_once():
    both = [user(1), KINDS["reasoning in tags"][1] | {"reasoning_content": "THOUGHT1"}]
    assert written("qwen3", both) == written("qwen3", KINDS["reasoning in tags"])


@pytest.mark.parametrize(
    ("name", "turn", "word"),
    [("qwen3", 0, "<tool_response>"), ("mistral_nemo", 0, "[AVAILABLE_TOOLS]"), ("muse_glimmer", 1, "<|eom|>")],
)
def test_no_turn_forges_a_tool_or_a_message(name, turn, word):
    tokenizer, messages = templates.tokenizer_for(file(name)), [user(1), answer(1)]
    tokenizer.add_tokens(["<tool_response>"])  # Qwen does not mark it as special.
    messages[turn]["content"] += word
    chats = ChatTokenizer(tokenizer, max_length=10**6)
    [row] = chats.encode([chats.render(Chat(messages, [1]))])
    assert word in tokenizer.decode(row.input_ids) and tokenizer.convert_tokens_to_ids(word) not in row.input_ids


MID_CALL = [user(1), call(1), templates.result(1), answer(1), user(2), answer(2)]
TWO_TURNS = [user(1), answer(1), user(2), answer(2)]


@pytest.mark.parametrize(
    ("name", "rows", "options", "expected"),
    [
        ("gptoss", [{"messages": TWO_TURNS}, {"messages": TWO_TURNS[:3]}], {}, ["<|return|>"]),
        ("gptoss", [{"messages": TWO_TURNS}, {"messages": [user(1), call(1)]}], {}, ["<|call|>", "<|return|>"]),
        ("gptoss", [{"messages": MID_CALL}], {"train_on_prompt": True}, ["<|call|>", "<|return|>"]),
        ("gptoss", [{"messages": [user(1), call(1, weight=0), *MID_CALL[2:]]}], {}, ["<|return|>"]),
        ("glm4moe", [{"messages": MID_CALL}], {}, ["<|observation|>", "<|user|>"]),
        ("qwen3", [{"messages": TWO_TURNS[:3]}], {}, ["<|im_end|>"]),
        ("qwen3", [{"messages": TWO_TURNS}], {"train_on_prompt": True, "max_length": 5}, ["<|im_end|>"]),
        ("qwen3", [{"text": "A text."}] * 3 + [{"messages": TWO_TURNS}], {}, ["</s>", "<|im_end|>"]),
    ],
)
def test_generation_stops_at_what_ends_a_last_answer(name, rows, options, expected, tmp_path):
    tokenizer, table = templates.tokenizer_for(file(name)), read_table(tiny.write(tmp_path / "rows.jsonl", rows))
    stops = tokenise(table, tokenizer, **{"max_length": 10**6} | options).stops
    assert sorted(tokenizer.convert_ids_to_tokens(stops)) == expected
