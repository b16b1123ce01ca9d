"""What importing a drop-in gives."""

import importlib
import pkgutil
import sys

import pytest

from wholebatch import integrations


@pytest.mark.parametrize("name", ["accelerate", "lightning", "sentence_transformers", "transformers"])
def test_a_missing_framework_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setitem(sys.modules, "pytorch_lightning", None)
    monkeypatch.delitem(sys.modules, f"wholebatch.integrations.{name}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"package {name}\b.*wholebatch\[{name.replace('_', '-')}\]"):
        importlib.import_module(f"wholebatch.integrations.{name}")


def test_every_public_module_lists_its_names():
    names = [module.name for module in pkgutil.walk_packages(integrations.__path__, "wholebatch.integrations.")]
    modules = [importlib.import_module(name) for name in names if "._" not in name]
    assert modules
    for module in modules:
        assert module.__all__ and all(hasattr(module, name) for name in module.__all__), module
