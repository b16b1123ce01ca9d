"""What both sandboxes need: calls of the C library, and the folders in which writes are let through."""

import ctypes
import os
from collections.abc import Iterable, Mapping


def libc(name: str, *arguments: object) -> int:
    """Call a function that fails by returning -1."""
    values = [
        os.fsencode(x) if isinstance(x, str) else ctypes.c_long(x) if isinstance(x, int) else x for x in arguments
    ]
    if (result := getattr(ctypes.CDLL(None, use_errno=True), name)(*values)) == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def unprotected_folders(environment: Mapping[str, str]) -> list[str]:
    """Devices, sockets and shared memory, and the caches that would cost a download or a compilation at every run.

    A variable such as HF_HUB_CACHE often names a whole disk, so only folders that a library itself names are listed.
    """
    cache = environment.get("XDG_CACHE_HOME") or "~/.cache"
    hugging_face = environment.get("HF_HOME") or f"{cache}/huggingface"
    torch = environment.get("TORCH_HOME") or f"{cache}/torch"
    caches = [f"{hugging_face}/hub", f"{hugging_face}/xet", f"{cache}/huggingface/datasets", f"{torch}/hub"]
    caches += [f"{cache}/torch_extensions", "~/.triton", "~/.nv"]
    found = (os.path.realpath(os.path.expanduser(path)) for path in caches)
    return ["/dev", "/proc", "/sys", "/run", *(p for p in found if os.path.isdir(p) and not is_under(os.getcwd(), [p]))]


def is_under(path: str, folders: Iterable[str]) -> bool:
    """Desktops mount the user's drives in /run/media, which therefore counts as no part of /run."""
    return any(
        f"{path}/".startswith(f"{folder}/") and not (folder == "/run" and path.startswith("/run/media/"))
        for folder in folders
    )
