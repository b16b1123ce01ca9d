"""A private copy-on-write view of every file system, for a process that may mount them.

A user namespace would give anyone that right, but there overlayfs cannot write below a folder of another owner or
group, as nearly every folder of a cluster is.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from wholebatch.diagnose.sandbox.system import is_under, libc

_CLONE_NEWNS = 0x20000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 1 << 5, 1 << 12, 1 << 13, 1 << 14, 1 << 18


def enter(scratch: Path, unprotected: Sequence[str]) -> None:
    """From now on, what this process and its children write goes to `scratch`, and only they see it."""
    start, root = os.getcwd(), scratch / "root"
    libc("unshare", _CLONE_NEWNS)
    libc("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    table = [line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    points = {os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), x)) for x in table}
    root.mkdir()
    for index, point in enumerate(sorted(filter(os.path.exists, {"/", *points, *unprotected}))):
        target = f"{root}{point}"
        if point in unprotected:
            libc("mount", point, target, None, _BIND | _RECURSIVE, None)
        elif not is_under(point, unprotected):
            try:
                _overlay(point, target, scratch / str(index))
            except OSError:
                if is_under(start, [point]) or point == "/":
                    raise
                # A mount of one file, or a file system such as FAT.
                libc("mount", point, target, None, _BIND, None)
                libc("mount", None, target, None, _REMOUNT | _BIND | _READ_ONLY, None)
    os.chdir(root)
    libc("mount", ".", "/", None, _MOVE, None)
    os.chroot(".")
    os.chdir(start)


def _overlay(point: str, target: str, layer: Path) -> None:
    os.chdir(point)  # Its name may hold the commas and colons that separate the options.
    upper, work, like = layer / "upper", layer / "work", os.stat(".")
    upper.mkdir(parents=True)
    work.mkdir()
    os.chown(upper, like.st_uid, like.st_gid)
    os.chmod(upper, like.st_mode)
    libc("mount", "overlay", target, "overlay", 0, f"lowerdir=.,upperdir={upper},workdir={work},redirect_dir=on")
