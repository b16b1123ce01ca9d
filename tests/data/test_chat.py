"""Rows become the template's own token ids, with each answer and its end-of-turn token as the targets."""

import functools
import itertools
import json

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from wholebatch.data.chat.batches import sequences
from wholebatch.data.chat.dataset import Statistics, tokenise
from wholebatch.data.chat.formats import Chat, detect, read_row
from wholebatch.data.chat.targets import ChatTokenizer
from wholebatch.data.tables import BadRow, Cells, read_table
from wholebatch.data.tables.digests import rows_hash
from wholebatch.errors import InputError, Notice

pytestmark = pytest.mark.filterwarnings("ignore::wholebatch.errors.Notice")

SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>", "<|call|>", "<|head|>", "[CALLS]"]
CHATML = r"""
{%- for m in messages %}{{ '<|start|>' + m.role + '\n' + m.content + '<|end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"""
TAGGED = r"""
{%- for m in messages %}{{ '<|start|>' + m.role + '\n' }}
{%- if m.role == 'assistant' %}{% generation %}{{ m.content + '<|end|>\n' }}{% endgeneration %}
{%- else %}{{ m.content + '<|end|>\n' }}{% endif %}{% endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"""
LLAMA2 = r"""
{%- for m in messages %}
{%- if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content | trim + ' [/INST]' }}
{%- elif m.role == 'assistant' %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}{% endfor %}"""
LLAMA3 = r"""
{{- bos_token }}{% for m in messages %}{{ '<|start|>' + m.role + '<|head|>\n\n' }}
{%- if m.tool_calls %}{{ m.tool_calls[0].function | tojson + '<|call|>' }}
{%- else %}{{ m.content | trim + '<|end|>' }}{% endif %}{% endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant<|head|>\n\n' }}{% endif %}"""
# The system prompt and the tools move to the last user turn.
MISTRAL = r"""
{%- set last = messages | selectattr('role', 'eq', 'user') | list | last %}{{ bos_token }}
{%- for m in messages %}
{%- if m.role == 'user' %}{{ '[INST]' }}
  {%- if m is sameas last and tools %}{{ tools | tojson }}{% endif %}
  {%- if m is sameas last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
  {{- m.content + '[/INST]' }}
{%- elif m.tool_calls %}{{ '[CALLS]' + m.tool_calls | map(attribute='function') | list | tojson + eos_token }}
{%- elif m.role == 'assistant' %}{{ m.content + eos_token }}
{%- elif m.role == 'tool' %}{{ '[RESULT]' + m.content + '[/RESULT]' }}{% endif %}{% endfor %}"""
GEMMA = r"""
{{- bos_token }}{% for m in messages %}
{%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Speakers take turns') }}{% endif %}
{{- '<|start|>' + ('user' if m.role == 'user' else 'model') + '\n' + m.content | trim + '<|end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|start|>model\n' }}{% endif %}"""
# Reasoning is kept only after the last user turn, and the last answer gets an empty block of it.
QWEN3 = r"""
{%- for m in messages %}{{ '<|start|>' + m.role + '\n' }}
{%- if m.role == 'assistant' %}
  {%- set parts = m.content.split('</think>') %}
  {%- set thought = m.reasoning_content or (parts[0].replace('<think>', '') | trim if parts[1:] else '') %}
  {%- if 'user' not in messages[loop.index:] | map(attribute='role') and (thought or loop.last) %}
    {{- '<think>\n' + thought + '\n</think>\n\n' }}{% endif %}
  {{- parts[-1].lstrip('\n') }}
  {%- for call in m.tool_calls or [] %}{{ '<tool>' + call.function | tojson + '</tool>' }}{% endfor %}
{%- else %}{{ m.content }}{% endif %}{{ '<|end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"""
EMPTY = "<think>\n\n</think>\n\n"
TEXT_ARGUMENTS = CHATML.replace(
    "m.content", "(m.tool_calls[0].function.name + m.tool_calls[0].function.arguments if m.tool_calls else m.content)"
)
STYLES = {  # each template, and the target that it should make of an answer
    "chatml": (CHATML, lambda answer: answer + "<|end|>"),
    "two-closings": (CHATML.replace("<|end|>", "<|end|></s>"), lambda answer: answer + "<|end|></s>"),
    "tagged": (TAGGED, lambda answer: answer + "<|end|>"),
    "llama2": (LLAMA2, lambda answer: f" {answer.strip()} </s>"),
    "llama3": (LLAMA3, lambda answer: answer.strip() + "<|end|>"),
    "mistral": (MISTRAL, lambda answer: answer + "</s>"),
    "gemma": (GEMMA, lambda answer: answer.strip() + "<|end|>"),
    "qwen3": (QWEN3, lambda answer: EMPTY + answer.lstrip("\n") + "<|end|>"),
}


@functools.cache
def make_tokenizer(template=None, bos=False, merges=()):
    """One token for each byte, apart from `merges`. Offsets lose their spaces, as RoBERTa's do."""
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), *SPECIAL]
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    opening = processors.TemplateProcessing("<s> $A" if bos else "$A", special_tokens=[("<s>", words.index("<s>"))])
    core.post_processor = processors.Sequence([processors.ByteLevel(False, trim_offsets=True), opening])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def turns(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def encode(tokenizer, example, max_length=10_000, **options):
    if isinstance(example, list):
        example = read_row(Cells({"messages": example}, {"messages": "messages"}))
    encoder = ChatTokenizer(tokenizer, max_length=max_length, **options)
    return encoder.encode([encoder.render(example)])[0]


def split(encoded):
    return [(list(one["input_ids"]), list(one["labels"])) for one in sequences(encoded._asdict())]


def runs(tokenizer, encoded):
    """The text of each run of targets, after the text before it."""
    found = []
    for ids, labels in split(encoded):
        assert all(label in (i, -100) for i, label in zip(ids, labels, strict=True))
        for is_target, run in itertools.groupby(enumerate(labels), lambda pair: pair[1] != -100):
            places, words = zip(*run, strict=True)
            found += [(tokenizer.decode(ids[: places[0]]), tokenizer.decode(list(words)))] if is_target else []
    return found


def targets(tokenizer, encoded):
    return [words for _, words in runs(tokenizer, encoded)]


def prompts(tokenizer, messages, **options):
    """What each answer follows at inference."""
    before = (messages[:index] for index, turn in enumerate(messages) if turn["role"] == "assistant")
    return [tokenizer.apply_chat_template(x, tokenize=False, add_generation_prompt=True, **options) for x in before]


def exchange(prompt, completion):
    return Chat(turns(prompt, completion), [1], is_exchange=True)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setattr("wholebatch.errors._said", set())
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def table(*rows, **options):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_table(str(tmp_path / "a.jsonl"), **options)

    return table


WORDS = ["a", "é🙂", " ", "\n", "assistant", "<|end|>", "</s>", "<|start|>assistant\n", "[/INST]"]
contents = st.lists(st.sampled_from(WORDS), max_size=4).map("".join)


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(contents, min_size=2, max_size=7), st.booleans(), st.integers(2, 150))
def test_ids_are_the_templates_and_targets_are_the_answers(style, texts, system, limit):
    template, target = STYLES[style]
    tokenizer = make_tokenizer(template, bos=True)
    messages = turns(*texts)
    if system and style not in ("llama2", "gemma"):
        messages.insert(0, {"role": "system", "content": texts[1]})
    whole = encode(tokenizer, given := messages)
    assert runs(tokenizer, whole) == list(zip(prompts(tokenizer, messages), map(target, texts[1::2]), strict=True))
    (*earlier, (ids, _)), rewrites = split(whole), style == "qwen3" or (style == "mistral" and system)
    assert len(earlier) == (len(texts) // 2 - 1 if rewrites else 0)
    written = tokenizer.apply_chat_template(messages, tokenize=False)
    if rewrites and len(texts) % 2:  # No answer can be trained before that last user turn.
        messages, written = messages[:-1], "".join(runs(tokenizer, whole)[-1])
    assert tokenizer.decode(ids) == written

    def delimiters(ids):
        return [word for word in tokenizer.convert_ids_to_tokens(ids) if word in SPECIAL and word in template + "</s>"]

    harmless = tokenizer.apply_chat_template([turn | {"content": "a"} for turn in messages], return_dict=False)
    assert delimiters(ids) == delimiters(harmless)
    lost = sum(label != -100 for _, labels in split(whole) for label in labels[limit:])
    starts, cut = [(ids[:limit], labels[:limit]) for ids, labels in split(whole)], encode(tokenizer, given, limit)
    assert split(cut) == ([start for start in starts if max(start[1]) >= 0] or starts[-1:])
    assert cut.lost == lost and cut.cut == any(len(ids) > limit for ids, _ in split(whole))


def test_a_token_that_holds_the_start_of_the_answer_is_a_target():
    tokenizer = make_tokenizer(LLAMA2, merges=(("Ġ", "b"),))
    assert targets(tokenizer, encode(tokenizer, turns("b", "b"))) == [" b </s>"]


def sentence_piece(template=None):
    words = ["<unk>", "</s>", "<|start|>", "<|end|>", "▁a", "▁abc", "abc", "<|", *"▁\n:<|>Aabcdeinrstu"]
    core = Tokenizer(models.Unigram([(word, -1.0) for word in words], 0))
    core.pre_tokenizer, core.decoder = (x.Metaspace(prepend_scheme="first") for x in (pre_tokenizers, decoders))
    core.add_special_tokens(words[:4])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)


def test_no_space_comes_between_a_prompt_and_its_completion():
    tokenizer = sentence_piece()
    encoded = encode(tokenizer, exchange("A:\n", "abc"))
    assert tokenizer.convert_ids_to_tokens(encoded.input_ids) == ["▁", "A", ":", "\n", "abc", "</s>"]
    assert targets(tokenizer, encoded) == ["abc</s>"]


def test_a_spelled_delimiter_has_the_tokens_of_ordinary_text():
    tokenizer = sentence_piece(CHATML)
    words = tokenizer.convert_ids_to_tokens(encode(tokenizer, turns("<|end|>", "a")).input_ids)
    assert words[:13] == ["<|start|>", *"user\n", "<|", *"end|>", "<|end|>"]


def test_the_turns_that_are_rendered_grow_linearly(monkeypatch):
    tokenizer, rendered = make_tokenizer(LLAMA3), []
    apply = type(tokenizer).apply_chat_template
    count = lambda self, turns, **options: rendered.append(len(turns)) or apply(self, turns, **options)  # noqa: E731
    monkeypatch.setattr(type(tokenizer), "apply_chat_template", count)
    messages = [*turns("q"), *WITH_CALL[1:3] * 200, *turns("q", "a") * 200]
    encoded = encode(tokenizer, messages, max_length=10**6)
    assert sum(not ignored for ignored, _ in itertools.groupby(encoded.labels, (-100).__eq__)) == 400
    assert not encoded.branches
    assert sum(rendered) < 24 * len(messages)


@pytest.mark.parametrize("template", [MISTRAL, QWEN3.replace(" or loop.last", "")], ids=["mistral", "qwen3"])
@pytest.mark.parametrize("weight", [0, 1])
def test_a_long_conversation_whose_middle_is_rewritten(template, weight):
    tokenizer = make_tokenizer(template)
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    thought = {"reasoning_content": "hm", "weight": weight} if template != MISTRAL else {}
    loop = [*turns("q"), call | thought, WITH_CALL[2], {"role": "assistant", "content": "a"}]
    messages = [{"role": "system", "content": "s"}, *turns("q", "a") * 19, *loop, *turns("q", "a") * 19]
    expected = prompts(tokenizer, messages)
    del expected[19 : 19 + (thought.get("weight") == 0)]
    encoded = encode(tokenizer, messages)
    assert [prompt for prompt, _ in runs(tokenizer, encoded)] == expected
    assert len(split(encoded)) == (39 if template == MISTRAL else 2)


def test_a_tokenizer_without_offsets():
    tokenizer = ByT5Tokenizer(chat_template=MISTRAL.replace("{{ bos_token }}", ""))
    assert targets(tokenizer, encode(tokenizer, turns("a", "é", "b", "b"))) == ["é</s>", "b</s>"]


def test_the_reasoning_of_every_answer_is_a_target():
    tokenizer = make_tokenizer(QWEN3)
    thought = "<think>\nhm\n</think>\n\n"
    expected = [thought + "a<|end|>", thought + "b<|end|>"]
    assert targets(tokenizer, encode(tokenizer, turns("q", thought + "a", "q", thought + "b"))) == expected
    messages = [turn | {"reasoning_content": "hm"} for turn in turns("q", "a", "q", "b")]
    assert targets(tokenizer, encode(tokenizer, messages)) == expected
    assert targets(tokenizer, encode(tokenizer, [*messages, *turns("thanks")])) == expected


def test_a_row_with_several_sequences_stays_one_row_and_stores_what_they_share_once(table):
    messages, tokenizer = turns("q" * 100, "a", "q", "b", "q", "c"), make_tokenizer(QWEN3)
    with pytest.warns(Notice, match="the 2 rows of .* make 4 sequences"):
        data = tokenise(table({"messages": messages}, {"messages": turns("x", "y")}), tokenizer, max_length=999)
    first, second = ([list(one["input_ids"]) for one in sequences(row)] for row in data.dataset)
    prefixes = {tuple(ids[:end]) for ids in first for end in range(1, len(ids) + 1)}
    assert list(map(len, data.dataset["input_ids"])) == [len(prefixes), len(second[0])]
    counts = data.statistics
    assert (counts.rows, counts.sequences, counts.longest) == (2, 4, len(first[-1]))
    assert (counts.tokens, counts.distinct) == (sum(map(len, first + second)), len(prefixes) + len(second[0]))
    assert counts.targets == 4 * (len(EMPTY) + 2)


def test_rows_of_one_sequence_have_the_hash_that_stored_runs_hold(table):
    data = tokenise(table({"messages": turns("q", "a", "r", "b", "s")}), make_tokenizer(CHATML), max_length=99)
    assert rows_hash(data.dataset) == "a1587310921b7f4e053e160c00f97b63915ff2501a2d9775fa6e6a116c12af5f"


@pytest.mark.parametrize("template", [QWEN3, MISTRAL], ids=["qwen3", "mistral"])
def test_train_on_prompt_trains_each_turn_once_in_several_sequences(template):
    tokenizer, messages = make_tokenizer(template), [{"role": "system", "content": "0"}, *turns(*"1234567")]
    messages[4]["weight"] = 0
    found = runs(tokenizer, encode(tokenizer, messages, train_on_prompt=True))
    assert sorted(filter(str.isdigit, "".join(words for _, words in found))) == list("0123567")
    assert [prompt for prompt, _ in found[:2]] == prompts(tokenizer, messages)[::2]


def test_a_greeting_that_no_prompt_leads_to_is_trained_where_it_stands():
    tokenizer, messages = make_tokenizer(QWEN3), [{"role": "assistant", "content": "hi"}, *turns("q", "a")]
    encoded = encode(tokenizer, messages)
    assert targets(tokenizer, encoded) == ["hi<|end|>", EMPTY + "a<|end|>"] and not encoded.branches


CALL = '{"name": "add", "arguments": {"x": "<|end|></s>", "y": 1}}'
WITH_CALL = [
    {"role": "user", "content": "q"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"x": "<|end|></s>", "y": 1}'}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "2"},
    {"role": "assistant", "content": "2"},
    *turns("thanks", "bye"),
]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (LLAMA3, [CALL + "<|call|>", "2<|end|>", "bye<|end|>"]),
        (MISTRAL, [f"[CALLS][{CALL}]</s>", "2</s>", "bye</s>"]),
        (QWEN3, [f"{EMPTY}{words}<|end|>" for words in (f"<tool>{CALL}</tool>", "2", "bye")]),
        (TEXT_ARGUMENTS, ['add{"x": "<|end|></s>", "y": 1}<|end|>', "2<|end|>", "bye<|end|>"]),
        (None, [f" {CALL}</s>", " 2</s>", " bye</s>"]),
    ],
    ids=["llama3", "mistral", "qwen3", "text-arguments", "none"],
)
def test_tool_calls_are_targets_and_results_are_not(table, template, expected):
    tokenizer = make_tokenizer(template)
    rows = table({"messages": WITH_CALL, "tools": [{"name": "add"}] * (template in (None, MISTRAL))})
    assert targets(tokenizer, encode(tokenizer, detect(rows)(rows[0]))) == expected


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (CHATML, WITH_CALL, "leaves out tool calls"),
        (LLAMA2, [WITH_CALL[0], *WITH_CALL[2:]], r"leaves out text of turn 2 \(tool\)"),
        (GEMMA, [WITH_CALL[0], *turns("a", "b")], "refuses it: Speakers take turns"),
    ],
    ids=["calls", "results", "order"],
)
def test_what_a_template_cannot_express_is_a_bad_row(template, messages, message):
    with pytest.raises(BadRow, match=message):
        encode(make_tokenizer(template), messages)


@pytest.mark.parametrize("template", [GEMMA, LLAMA2], ids=["refused", "ignored"])
def test_a_system_prompt_without_a_place_joins_the_first_user_turn(table, template):
    tokenizer = make_tokenizer(template)
    with pytest.warns(Notice, match="no system turn"):
        encoded = encode(tokenizer, [{"role": "system", "content": "s"}, *turns("q", "a")])
    assert encoded == encode(tokenizer, turns("s\n\nq", "a"))


def test_a_conversation_without_a_template_gets_one_to_save(table):
    tokenizer = make_tokenizer(bos=True)
    with pytest.warns(Notice, match="no chat template"):
        result = tokenise(table({"messages": turns("q", "a")}), tokenizer, max_length=99)
    ids = result.dataset[0]["input_ids"]
    assert tokenizer.decode(ids) == "<s>User: q\nAssistant: a</s>\n"
    assert make_tokenizer(result.plain_template).apply_chat_template(turns("q", "a"), return_dict=False) == ids


def test_three_prompt_and_four_answer_tokens_at_limit_five():
    encoded = encode(make_tokenizer(), exchange("abc", "defg"), max_length=5)
    assert [int(label != -100) for label in encoded.labels] == [0, 0, 0, 1, 1]


def test_without_a_template_the_prompt_keeps_its_own_tokens():
    tokenizer = make_tokenizer(bos=True, merges=(("a", "b"),))
    encoded = encode(tokenizer, exchange("a", "bab"))
    assert tokenizer.convert_ids_to_tokens(encoded.input_ids) == ["<s>", "a", "b", "ab", "</s>"]
    assert targets(tokenizer, encoded) == ["bab</s>"]


@pytest.mark.parametrize("text", ["ab ", "<s>ab ", "ab </s>"])
def test_text_gets_its_special_tokens_once(text):
    tokenizer = make_tokenizer(bos=True)
    encoded = encode(tokenizer, text)
    assert tokenizer.decode(encoded.input_ids) == "<s>ab </s>"
    assert encoded.labels == [-100, *encoded.input_ids[1:]]


@pytest.mark.parametrize("template", [None, CHATML], ids=["none", "chatml"])
def test_train_on_prompt(template):
    encoded = encode(make_tokenizer(template), exchange("abc", "d"), train_on_prompt=True)
    assert encoded.labels == [-100, *encoded.input_ids[1:]]


def test_train_on_prompt_obeys_a_mark():
    tokenizer, messages = make_tokenizer(CHATML), turns("q", "a", "r", "b")
    messages[1]["weight"] = 0
    assert targets(tokenizer, encode(tokenizer, messages, train_on_prompt=True)) == [
        "user\nq<|end|>\n<|start|>assistant\n",
        "\n<|start|>user\nr<|end|>\n<|start|>assistant\nb<|end|>\n",
    ]


@pytest.mark.parametrize("word", ["ab ", "a" * 64])
def test_a_long_text_is_cut_as_if_it_were_tokenised_whole(word):
    tokenizer = make_tokenizer(merges=tuple(("a" * 2**n,) * 2 for n in range(6)))
    ids = tokenizer(word * 2000)["input_ids"][:50]
    encoded = encode(tokenizer, word * 50_000, max_length=50)
    assert encoded[:3] == (ids, [-100, *ids[1:]], True)
    assert encoded.lost == pytest.approx(len(tokenizer(word)["input_ids"]) * 50_000, rel=0.01)


SHAREGPT = [{"from": "human", "value": "q\n\nx"}, {"from": "gpt", "value": "7"}]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": turns("q\n\nx", "7"), "prompt": "other", "text": "other"}, None),
        ({"messages": json.dumps(turns("q\n\nx", "7"))}, None),
        ({"messages": turns([{"type": "text", "text": "q\n\nx"}], 7)}, None),
        ({"conversations": SHAREGPT}, None),
        ({"instruction": "q", "input": "x", "output": "7", "text": "other"}, None),
        ({"instruction": "q\n\nx", "input": "", "output": "7"}, None),
        ({"prompt": "q\n\nx", "input": "x", "completion": "7"}, None),
        ({"prompt": "q", "input": "x", "completion": "7"}, None),
        ({"instruction": "q", "question": "x", "answer": "7"}, None),
        ({"instruction": "q", "text": "x", "output": "7"}, None),
        ({"instruction": "q\n\nx", "text": "Task: q\n\nx Answer: 7", "output": "7"}, None),
        ({"question": "q", "passage": "x", "answer": "7", "label": True, "weight": 1}, None),
        ({"messages": turns("q\n\nx"), "response": "7"}, None),
        ({"input": turns("q\n\nx"), "output": "7", "reasoning": "off"}, None),
        ({"messages": turns("q\n\nx", [{"type": "text", "value": "7"}]), "images": []}, None),
        ({"prompt": json.dumps(turns("q\n\nx")), "completion": json.dumps(turns("", "7")[1:])}, None),
        ({"messages": turns("q\n\nx", "7"), "images": ["a.png"]}, "ignore=images"),
        ({"chosen": turns("q\n\nx", "7"), "rejected": turns("q", "8")}, "messages=chosen"),
        ({"prompt": turns("q\n\nx"), "completion": turns("", "7")[1:]}, None),
        ({"input": "q\n\nx", "output": "7"}, None),
        ({"Question": "q\n\nx", "Answer": 7}, None),
        ({"messages": turns("a", "b"), "title": "q\n\nx", "body": "7"}, "prompt=title,completion=body"),
        ({"log": SHAREGPT}, "messages=log"),
    ],
)
def test_every_format_gives_the_same_conversation(table, row, columns):
    rows = table(row, columns=columns)
    chat = detect(rows)(rows[0])
    assert (chat.messages, chat.trained) == (turns("q\n\nx", "7"), [1])


def test_which_turns_are_trained(table):
    rows = table(
        {"system": "s", "history": [["a", "b"]], "prompt": "c", "completion": "d"},
        {"prompt": turns("a", "b", "c"), "completion": "d"},
        {"messages": [*turns("a"), {"role": "assistant", "content": "b", "weight": 0}, *turns("c", "d")]},
        {"messages": [*turns("a"), {"role": "assistant", "content": "b", "train": False}, *turns("c", "d")]},
        {"messages": [*turns("a"), {"role": "assistant", "content": "b", "masked": True}, *turns("c", "d")]},
    )
    chats = list(map(detect(rows), rows))
    assert [chat.trained for chat in chats] == [[2, 4], [3], [3], [3], [3]]
    assert chats[0].messages[1:] == chats[1].messages == chats[2].messages == turns(*"abcd")


def test_parquet_and_sharegpt_tool_calls_equal_json_ones(table, tmp_path):
    datasets.Dataset.from_list([{"messages": WITH_CALL}]).to_parquet(tmp_path / "a.parquet")
    plain, stored = table({"messages": WITH_CALL}), read_table(str(tmp_path / "a.parquet"))
    assert detect(stored)(stored[0]) == detect(plain)(plain[0])
    shared = table({"conversations": [SHAREGPT[0], {"from": "function_call", "value": CALL}]})
    assert detect(shared)(shared[0]).messages[1]["tool_calls"] == [{"type": "function", "function": json.loads(CALL)}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "a"}]}, "turn 1 of 'messages', the role 'narrator' is unknown"),
        ({"messages": turns("a", None)}, "turn 2 of 'messages', the content is missing"),
        ({"messages": turns([{"type": "image"}])}, "only parts of type 'text'"),
        ({"messages": turns("q", [{"type": "text", "words": "a"}])}, "only parts of type 'text' with a text"),
        ({"messages": turns("q", "a"), "images": ["a.png"]}, "'images' changes.*--columns ignore=images"),
        ({"messages": turns("q", "a"), "rejected": turns("q", "b")}, "'rejected' changes.*messages=chosen"),
        ({"messages": turns("q", "a"), "label": 0}, "'label' is 0, not true or false.*ignore=label"),
        ({"messages": turns("q", "a"), "weight": 0.5}, "'weight' is 0.5, but can only be 0 or 1"),
        ({"messages": [{"role": "user", "content": "q", "images": ["a.png"]}]}, "turn 1.*'images' changes"),
        ({"messages": [{"role": "user", "content": "q", "train": True}]}, "'train' makes a user turn a target"),
        ({"messages": turns("q", "a"), "tools": [{"name": "add"}]}, "leaves out tools.*ignore=tools"),
        ({"prompt": "q", "completion": "a", "reasoning": "hm"}, "leaves out reasoning of turn 2"),
        ({"question": "q", "choices": ["a", "b"], "answer": 1}, "'choices' changes"),
        ({"prompt": turns("q", "The sky is"), "completion": " blue"}, "ends with the start of an answer"),
        ({"messages": "hello"}, "should be a JSON object"),
        ({"messages": []}, "'messages' is empty"),
        ({"prompt": "a", "completion": "", "text": "a"}, "'completion' is empty"),
    ],
)
def test_bad_rows_name_their_line(table, row, message):
    rows, tokenizer = [{"messages": turns("q", "a")}, row], make_tokenizer(CHATML)
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        tokenise(table(*rows), tokenizer, max_length=99)
    assert list(tokenise(table(*rows, skip_bad_rows=True), tokenizer, max_length=99).dataset["row"]) == [0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [(None, "no known format.*'a', 'b'"), ("prompt=a", "no column for completion"), ("prompt=a,text=b", "mixes")],
)
def test_unknown_formats(table, columns, message):
    with pytest.raises(InputError, match=message):
        detect(table({"a": 1, "b": 2}, columns=columns))


def test_the_end_token_is_a_target_although_it_pads(table):
    tokenizer = make_tokenizer()
    result = tokenise(table({"text": "a"}, {"text": "ab"}), tokenizer, max_length=9)
    b, end = tokenizer.convert_tokens_to_ids("b"), tokenizer.pad_token_id
    assert list(result.dataset["labels"]) == [[-100, end], [-100, b, end]]


def test_statistics_and_notices(table):
    pairs = [("a", "b</s>"), ("abc", "defg"), ("abcde", "f")]
    rows = table(*({"prompt": prompt, "completion": completion} for prompt, completion in pairs))
    with pytest.warns(Notice) as notices:
        result = tokenise(rows, make_tokenizer(), max_length=5)
    counts = {"rows": 3, "tokens": 13, "targets": 4, "longest": 5, "cut_rows": 2, "rows_without_targets": 1}
    assert result.statistics == Statistics(**counts, sequences=3, distinct=13, lost_targets=5)
    cut, empty = (str(notice.message) for notice in notices)
    assert cut.startswith("2 of 3 rows") and cut.endswith("loses 56% of the targets.")
    assert empty.startswith("1 of 3 rows") and empty.endswith("a.jsonl, line 3.")


def test_rows_that_are_marked_as_bad_are_left_out_and_the_rest_is_listed(table):
    chat = [{"role": "user", "content": "q", "name": "Ada"}, {"role": "assistant", "content": "a", "rank": 0}]
    chat[1]["reasoning"] = "hm"
    marks = [{"label": True}, {"label": False}, {"weight": 0}, {}]
    rows = table(*({"id": 1, "messages": chat, "text": "q a"} | x for x in marks), columns="ignore=reasoning")
    with pytest.warns(Notice) as notices:
        assert list(tokenise(rows, make_tokenizer(CHATML), max_length=99).dataset["row"]) == [0, 3]
    unread, left_out = (str(notice.message) for notice in notices)
    assert unread.endswith("a.jsonl: 'id', 'messages.rank', 'messages.reasoning', 'name of a turn', 'text'.")
    assert left_out.startswith("2 of 4 rows")
    assert [line.partition(", with ")[2] for line in rows.account()] == [
        "messages=messages, label=label, weight=weight"
    ]


def test_files_of_different_formats_are_read_together(table, tmp_path):
    rows = [{"messages": turns("q\n\nx", "7")}, {"conversations": SHAREGPT}, {"question": "q\n\nx", "answer": 7}]
    for number, row in enumerate([*rows, {"instruction": "q", "input": "x", "output": "7"}]):
        (tmp_path / f"part-{number}.jsonl").write_text(json.dumps(row))
    tokenizer = make_tokenizer(CHATML)
    result = tokenise(read_table(f"{tmp_path}/part-*.jsonl"), tokenizer, max_length=99)
    assert list(result.dataset["labels"]) == [encode(tokenizer, turns("q\n\nx", "7")).labels] * 4


def test_no_target_at_all_is_an_error(table):
    with pytest.raises(InputError, match="--max-length 3 cuts them"):
        tokenise(table({"prompt": "abc", "completion": "d"}), make_tokenizer(), max_length=3)
    with pytest.raises(InputError, match="none has an assistant turn"):
        tokenise(table({"messages": turns("q")}), make_tokenizer(CHATML), max_length=99)
