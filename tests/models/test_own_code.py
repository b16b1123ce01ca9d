"""Models that come with Python code."""

import json
import re
from pathlib import Path

import chats
import pytest
import tiny
import torch
import transformers
from sentence_transformers import SentenceTransformer

from wholebatch.errors import InputError
from wholebatch.models import loading
from wholebatch.models.config import ModelConfig

CODE = {
    "factor.py": "FACTOR = 3\n",
    "modeling_own.py": """
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel
from .factor import FACTOR

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaModel):
    def __init__(self, config):
        super().__init__(config)
        self.norm.variance_epsilon = FACTOR

class OwnForCausalLM(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.variance_epsilon = FACTOR

class NewForCausalLM(OwnForCausalLM):
    config_class = OwnConfig
""",
    "tokenization_own.py": """
from transformers import PreTrainedTokenizerFast

class OwnTokenizerFast(PreTrainedTokenizerFast):
    pass
""",
    "unused.py": "",
}
KNOWN = {"AutoModel": "modeling_own.OwnModel", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
NEW = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.NewForCausalLM"}
ROW = {"question": "w1 w2", "answer": "w3 w4"}


def amend(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.fixture
def base(tmp_path, monkeypatch):
    for module in (transformers.dynamic_module_utils, transformers.utils.hub):
        monkeypatch.setattr(module, "HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    folder = Path(chats.model(tmp_path / "base"))
    for name, code in CODE.items():
        (folder / name).write_text(code)
    amend(folder / "config.json", auto_map=KNOWN | {"AutoModelForMaskedLM": "unused.Head"})
    amend(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "tokenization_own.OwnTokenizerFast"]})
    return folder


def train(command, base, *flags):
    data = tiny.write(base.with_name("rows.jsonl"), [ROW] + [{"question": "w5", "answer": "w6"}] * (command == "embed"))
    places = ["--model", base, "--data", data, "--eval-data", data, "--out", base.with_name("out")]
    return tiny.command(command, *places, "--steps", 1, "--lr", 0.01, *flags)


def by_its_card(folder):
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("path/to/this/folder", str(folder)), names := {})
    return names


@pytest.mark.parametrize("command", ["sft", "embed"])
def test_it_is_refused_with_both_ways_on(command, base, capsys):
    assert train(command, base) == 2
    assert re.search("modeling_own.OwnModel.*--trust-remote-code.*--ignore-remote-code", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer_config.json", {"auto_map": [None, "own.Class"]}),
        ("preprocessor_config.json", {"auto_map": {"AutoImageProcessor": "own.Class"}}),
        ("modules.json", [{"type": "own.Class"}]),
    ],
)
def test_so_is_code_beside_the_model(file, content, tmp_path):
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"own\.Class.*--trust-remote-code to run it\.$"):
        loading.admit(ModelConfig(str(tmp_path)))


@pytest.mark.parametrize(
    ("new_type", "flags", "epsilon"),
    [
        (False, ["--trust-remote-code", "--lora-rank", 2, "--merge"], 3),
        (True, ["--trust-remote-code"], 3),
        (False, ["--ignore-remote-code"], 1e-6),
    ],
)
def test_the_code_that_trained_is_the_code_that_the_card_loads(new_type, flags, epsilon, base):
    if new_type:
        amend(base / "config.json", model_type="own", auto_map=NEW)
    assert train("sft", base, *flags) == 0
    out, trusted = base.with_name("out"), "--trust-remote-code" in flags
    turns = [{"role": "user", "content": ROW["question"]}, {"role": "assistant", "content": ROW["answer"]}]
    row = {name: torch.tensor([ids]) for name, ids in chats.tokens({"messages": turns}).items()}
    for folder in (card.parent for card in out.glob("*/README.md")):
        loaded = by_its_card(folder)
        assert loaded["model"](**row).loss.item() == pytest.approx(tiny.lines(out / "eval.jsonl")[-1]["loss"], rel=1e-5)
        assert loaded["model"].get_decoder().norm.variance_epsilon == epsilon
        assert (type(loaded["tokenizer"]).__name__ == "OwnTokenizerFast") == trusted
        assert any("auto_map" in file.read_text() for file in folder.glob("*.json")) == trusted
    if trusted:  # Other code makes another run.
        (base / "modeling_own.py").write_text(CODE["modeling_own.py"] + "# Changed.\n")
        assert train("sft", base, *flags) == 2


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 2]])
def test_a_term_that_the_code_adds_to_the_loss_is_refused(flags, base, capsys):
    (base / "penalised.py").write_text("""
from transformers import LlamaForCausalLM

class Penalised(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        if output.loss is not None:
            output.loss = output.loss + output.logits.logsumexp(-1).square().mean() / 100
        return output
""")
    amend(base / "config.json", auto_map={"AutoModelForCausalLM": "penalised.Penalised"})
    assert train("sft", base, "--trust-remote-code", *flags) == 2
    assert "error: The model's own loss differs" in capsys.readouterr().err
    assert train("sft", base, "--ignore-remote-code", *flags) == 0


def test_an_embedding_model_keeps_all_its_code(base):
    SentenceTransformer(str(base), trust_remote_code=True).save(str(base), create_model_card=False)
    (base / "own_pooling.py").write_text(
        "from sentence_transformers.sentence_transformer.modules import Pooling\nclass OwnPooling(Pooling): pass\n"
    )
    first, second = json.loads((base / "modules.json").read_text())
    (base / "modules.json").write_text(json.dumps([first, second | {"type": "own_pooling.OwnPooling"}]))
    assert train("embed", base, "--trust-remote-code") == 0
    transformer, pooling = by_its_card(folder := base.with_name("out") / "model")["model"]
    assert transformer.auto_model.norm.variance_epsilon == 3 and type(pooling).__name__ == "OwnPooling"
    assert {file.name for file in folder.glob("*.py")} == {*CODE, "own_pooling.py"}
