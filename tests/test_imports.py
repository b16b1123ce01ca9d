"""A name with a leading underscore is used only within its own folder. `lint-imports` checks the rest."""

import ast
from pathlib import Path

import wholebatch

SOURCE = Path(wholebatch.__file__).parent


def foreign_private_names(text, folder):
    """`folder` is the importing file's, as the parts of a dotted name."""
    for node in ast.walk(ast.parse(text)):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
            private = next((at for at, part in enumerate(parts) if part[0] == "_" and part[-1] != "_"), None)
            if parts[0] == "wholebatch" and private is not None:
                is_module = not SOURCE.parent.joinpath(*parts[:private]).with_suffix(".py").exists()
                if tuple(parts[: private if is_module else private - 1]) != folder:
                    yield ".".join(parts)


def test_no_file_imports_a_private_name_of_another_folder():
    found = [
        (file.name, name)
        for file in SOURCE.rglob("*.py")
        for name in foreign_private_names(file.read_text(), file.parent.relative_to(SOURCE.parent).parts)
    ]
    assert not found


def test_such_an_import_is_found():
    text = "from wholebatch.batching.plan import _pad, cost\nimport wholebatch.batching._own"
    assert len(list(foreign_private_names(text, ("wholebatch", "fast")))) == 2
    assert not list(foreign_private_names(text, ("wholebatch", "batching")))
