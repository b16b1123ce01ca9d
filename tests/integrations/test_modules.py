"""What importing a drop-in gives."""

import importlib
import sys

import pytest


@pytest.mark.parametrize("name", ["accelerate", "lightning", "sentence_transformers", "transformers", "trl"])
def test_a_missing_framework_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setitem(sys.modules, "pytorch_lightning", None)
    monkeypatch.delitem(sys.modules, f"wholebatch.integrations.{name}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"package {name}\b.*wholebatch\[{name.replace('_', '-')}\]"):
        importlib.import_module(f"wholebatch.integrations.{name}")
