"""The model card, as a Markdown reader and a YAML reader see it."""

import random
from pathlib import Path

import chats
import datasets
import pytest
import tiny
import tiny_towers
import torch
import yaml
from markdown_it import MarkdownIt

from wholebatch.recipes.commands import parse
from wholebatch.recipes.embed.settings import EmbedSettings
from wholebatch.training import card


def read(text):
    """The header, the rest as HTML, and the code blocks by their language."""
    _, header, body = text.split("---\n", 2)
    reader = MarkdownIt().enable("table")
    blocks = {token.info: token.content for token in reader.parse(body) if token.type == "fence"}
    return yaml.safe_load(header), reader.render(body), blocks


@pytest.mark.parametrize(
    ("command", "flags", "libraries"),
    [
        ("embed", [], {"model": "sentence-transformers"}),
        ("sft", ["--lora-rank", 2, "--merge", "--samples", 0], {"model": "peft", "merged": "transformers"}),
        ("prefer", [], {"model": "transformers", "best": "transformers"}),
    ],
)
def test_each_saved_model_has_a_card_whose_code_loads_it(command, flags, libraries, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    generator, base, out = random.Random(0), tmp_path / "base", tmp_path / "out"
    if command == "prefer":
        tiny_towers.saved(base, "clip")
        data = tiny_towers.parquet(tmp_path / "rows.parquet", tiny_towers.choices(5))
    else:
        (chats.model if command == "sft" else tiny.model)(base)
        rows = [{"question": tiny.text(generator), "answer": tiny.text(generator)} for _ in range(5)]
        data = tiny.write(tmp_path / "rows.jsonl", rows)
    for name in ("a.png", "b.png"):
        (tmp_path / name).write_bytes(tiny_towers.png(generator))
    assert (
        tiny.command(command, "--model", base, "--data", data, "--eval-data", data, "--out", out, "--lr", 0.01, *flags)
        == 0
    )
    before, after = (line["loss"] for line in tiny.lines(out / "eval.jsonl"))
    for folder, library in libraries.items():
        text = (out / folder / "README.md").read_text()
        header, _, blocks = read(text)
        assert header["library_name"] == library and "base_model" not in header and tmp_path.name not in text
        assert f"`{Path(data).name}` (5 rows)" in text and f"| `loss` | {before:.4f} | {after:.4f} |" in text
        assert yaml.safe_load(blocks["yaml"]).items() >= {"model": "base", "lr": 0.01}.items()
        exec(blocks["python"].replace("path/to/this/folder", str(out / folder)), names := {})
        assert isinstance(names["model"], torch.nn.Module)


def test_text_stays_text_and_the_settings_are_a_config_file(tmp_path):
    prompt, data = "```\n# <b>Query</b>: \x1b[1m", "`<i>x`\n# [a](b).csv"
    usual = {"model": "owner/name", "out": Path("o"), "query_prompt": prompt, "dims": (8, 4), "shuffle": False}
    settings = EmbedSettings(data=f"{data},~/secret/b.csv,../secret/c.csv", steps=3, **usual)
    text = card.text(settings, card.Usage("library", "task", "pass"), rows=1, step=3, evaluations=[])
    header, page, blocks = read(text)
    assert header["base_model"] == "owner/name" and "secret" not in text and "\x1b" not in text
    assert page.count("<h1>") == 1 and not any(tag in page for tag in ("<b>", "<i>", "<a "))
    assert "<code>`&lt;i&gt;x`\\n# [a](b).csv</code>, <code>b.csv</code>, <code>c.csv</code>" in page
    (file := tmp_path / "again.yaml").write_text(blocks["yaml"])
    assert parse(EmbedSettings, ["--config", str(file), "--data=d", "--out=o"]).decisive() == settings.decisive()
