"""Virtual environments that borrow this one's packages, so that making one needs no download."""

import sysconfig
import venv
from pathlib import Path


def without(folder, *names):
    """The Python of a new environment that lacks the packages of these names."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.removeprefix("__editable__.").partition("-")[0] not in names:
            (site / entry.name).symlink_to(entry)
    return str(Path(folder, "bin/python"))
