"""The code in the manual runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq

ROOT = Path(__file__).parents[1]


def code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def test_the_library_page():
    names = {}
    exec(code("docs/library.md"), names)
    assert names["result"].counts == {"loss": 4} and names["model"].weight.grad.any()


def test_the_readme_example(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.model(tmp_path, "llama", AutoModelForCausalLM))
    names = {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "dataset": [{"input_ids": [5] * size, "labels": [5] * size} for size in (3, 9)],
        "collate": DataCollatorForSeq2Seq(tiny.tokenizer()),
    }
    exec(code("README.md"), names)
    assert names["result"].counts == {"loss": 10}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
