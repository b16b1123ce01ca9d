"""The model card, as a Markdown reader and a YAML reader see it."""

import random
from pathlib import Path

import chats
import pytest
import tiny
import tiny_towers
import torch
import yaml
from markdown_it import MarkdownIt

from wholebatch.recipes.flags import EmbedSettings
from wholebatch.training import card
from wholebatch.training.command import parse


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


def test_text_stays_text_and_the_settings_are_a_config_file(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    prompt, data = "a\n```\n# <b>Query</b>: \x1b[1m", "`<i>x`\n# [a](b).csv"
    usual = {"model": "owner/name", "out": Path("o"), "query_prompt": prompt, "dims": (8, 4), "shuffle": False}
    settings = EmbedSettings(data=f"{data},~/secret/b.csv,../secret/c.csv", steps=3, **usual)
    text = card.text(settings, card.Usage("library", "task", "pass"), rows=1, step=3, evaluations=[])
    header, page, blocks = read(text)
    assert header["base_model"] == "owner/name" and "secret" not in text and "\x1b" not in text
    assert page.count("<h1>") == 1 and not any(tag in page for tag in ("<b>", "<i>", "<a "))
    assert "<code>\\x60&lt;i&gt;x\\x60\\n# [a](b).csv</code>, <code>b.csv</code>, <code>c.csv</code>" in page
    (file := tmp_path / "again.yaml").write_text(blocks["yaml"])
    assert parse(EmbedSettings, ["--config", str(file), "--data=d", "--out=o"]).decisive() == settings.decisive()


@pytest.mark.parametrize("command", ["sft", "embed", "prefer"])
def test_pages_and_cards_have_no_folder_and_no_text_of_the_data(command, tmp_path, monkeypatch):
    (home := tmp_path / "client acme" / "merger").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    if command == "prefer":
        tiny_towers.saved(home / "base", "clip")
        rows = [row | {"caption": "hush w1"} for row in tiny_towers.choices(5)]
        data = tiny_towers.parquet(home / "rows.parquet", [*rows, rows[0] | {"jpg_0": b"hush"}])
    else:
        (chats.model if command == "sft" else tiny.model)(home / "base")
        rows = [{"question": f"hush w{n}", "answer": f"w{n} hush"} for n in range(5)]
        data = tiny.write(home / "rows.jsonl", [*rows, {"question": {"hush": 1}, "answer": "hush"}])
    relative = Path(data).relative_to(tmp_path)
    flags = ["--model", "client acme/merger/base", "--data", relative, "--eval-data", data, "--out", home / "out"]
    assert tiny.command(command, *flags, "--skip-bad-rows", "--steps", 1) == 0
    assert "Skipped 1 of 6 rows" in (home / "out/report.html").read_text()
    for page in [home / "out/report.html", *home.glob("out/*/README.md")]:
        text = page.read_text()
        assert Path(data).name in text
        assert [word for word in ("acme", "merger", tmp_path.name, "hush", "<img", "<pre") if word in text] == []
