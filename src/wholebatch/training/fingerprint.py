"""What makes two runs the same run: the command, the settings that decide the result, and the content of the data."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from typing import Any

from wholebatch.training.settings import Settings, flag


class RunFingerprint:
    def __init__(self, settings: Settings, fingerprints: Mapping[str, str | None]) -> None:
        self._settings = settings
        self._defaults = _as_json({item.name: item.default for item in fields(settings) if item.default is not MISSING})
        self._compared = _as_json({**settings.decisive(), **fingerprints})
        self.stored = {"command": settings.command, **self._compared}
        """What `run.json` holds."""
        if os.path.isdir(folder := os.path.expanduser(settings.model)):
            with suppress(ValueError):  # On Windows, no path leads to another drive.
                self.stored["model_from_out"] = os.path.relpath(
                    os.path.realpath(folder), os.path.realpath(settings.out)
                )

    def changes(self, theirs: Mapping[str, Any]) -> dict[str, str]:
        """How this run differs from a stored one, in words, by the name of each setting."""
        if theirs["command"] != self._settings.command:
            return {"command": f"it was made by `wholebatch {theirs['command']}`"}
        found = {}
        for name, now in self._compared.items():
            before = theirs.get(name, self._defaults.get(name))  # A setting that is newer than the run was not set.
            if before == now or (name == "model" and self._same_folder(theirs)):
                continue
            words = f"the content of {flag(name)} has changed"
            found[name] = words if name.endswith("data") else f"{flag(name)} was {before} and is now {now}"
        return found

    def _same_folder(self, theirs: Mapping[str, Any]) -> bool:
        """The stored name is relative to a working folder that may have changed, so the way from --out counts too."""
        places = [os.path.expanduser(theirs["model"])]
        if "model_from_out" in theirs:
            places.append(os.path.join(self._settings.out, theirs["model_from_out"]))
        ours = os.path.expanduser(self._settings.model)
        return os.path.isdir(ours) and any(os.path.isdir(place) and os.path.samefile(place, ours) for place in places)


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values))
