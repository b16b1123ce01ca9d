"""Under the chat templates that TRL ships, the targets follow the generation prompt. `tests/templates.py` has all."""

import pytest
import templates
from templates import KINDS

from wholebatch.data.chat.targets import ChatTokenizer

pytestmark = pytest.mark.filterwarnings("ignore::wholebatch.errors.Notice")

CALLS = [kind for kind in KINDS if "call" in kind]
REFUSED = {
    "cohere2": [*CALLS, "reasoning in a key"],
    "deepseek_r1_distill": CALLS,
    "deepseek_r1_distill_v2": CALLS,
    "gemma4_v10": ["a call with text"],
    "glm5": [],
    "gptoss": ["parallel calls"],
    "inkling": [],
    "llama3_1": ["reasoning in a key", "parallel calls", "a call with text"],
    "mistral_nemo": ["reasoning in a key", "a call with text"],
    "muse_spark": [],
    "olmo3_instruct": ["reasoning in a key"],
    "qwen3": [],
    "qwen3_5_think": [],
    "smolvlm": [*CALLS, "reasoning in a key"],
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
        ("olmo3_instruct", "a call and weights", '<function_calls>tide(port="PORT1")</function_calls><|im_end|>'),
        ("glm5", "one turn", "SAID1.<|user|>"),
        ("cohere2", "one turn", "SAID1.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("phi3", "one turn", "SAID1.<|end|>"),
    ],
)
def test_the_targets(name, kind, expected):
    tokenizer = templates.tokenizer_for(file(name))
    _, runs = templates.encoded(ChatTokenizer(tokenizer, max_length=10**6), tokenizer, KINDS[kind], None)
    assert [words for _, words in runs] == [expected]
