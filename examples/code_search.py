"""Fine-tune a small embedding model to find a function from its docstring.

    python examples/code_search.py runs/demo [more flags of `wholebatch embed`]

The pairs come from the standard library of the Python that runs this. Whole files are held out for evaluation.
"""

import ast
import json
import sys
import sysconfig
import warnings
import zlib
from pathlib import Path

from wholebatch import cli

SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
EVALUATION_ROWS = 500


def pairs(file):
    """The first paragraph of each docstring, and its function without it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and len(node.body) > 1:
            words = (ast.get_docstring(node) or "").split("\n\n")[0].split()
            if len(words) >= 4:
                node.body = node.body[1:]
                yield {"query": " ".join(words).encode(errors="replace").decode(), "positive": ast.unparse(node)}


def main(folder, *flags):
    library, rows = Path(sysconfig.get_path("stdlib")), {"train": [], "test": []}
    names = [file.relative_to(library) for file in library.rglob("*.py")]
    for name in sorted(name for name in names if SKIPPED.isdisjoint(name.parts)):
        held_out = zlib.crc32(name.as_posix().encode()) % 8 == 0 and len(rows["test"]) < EVALUATION_ROWS
        rows["test" if held_out else "train"] += pairs(library / name)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for split, found in rows.items():
        Path(folder, f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in found))
    print(f"{len(rows['train']):,} pairs to train on, and {len(rows['test']):,} from other files to evaluate on.")
    files = ["--data", f"{folder}/train.jsonl", "--eval-data", f"{folder}/test.jsonl", "--out", folder]
    recipe = "--model sentence-transformers/all-MiniLM-L6-v2 --batch-size 128 --steps 12 --lr 5e-5 --max-length 96"
    cli.main(["embed", *recipe.split(), *files, *flags])


if __name__ == "__main__":
    main(*sys.argv[1:] or ["runs/demo"])
