"""Having the kernel ask before each system call that would change a file. It needs no privilege, and Docker allows it.

Reading is never intercepted, nor is writing to a file that is already open. See seccomp_unotify(2).
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import struct
from dataclasses import dataclass
from typing import Literal, NamedTuple

from wholebatch.diagnose.sandbox.system import libc

Action = Literal["open", "create", "link", "rename", "remove", "truncate", "attributes"]


class _Call(NamedTuple):
    x86_64: int
    aarch64: int | None
    action: Action
    arguments: str
    """A letter for each: a `d`escriptor that the next path starts from, a `p`ath, or `P` if its last symbolic link is
    followed, `f`lags, or `_` for any other."""


_CALLS = {
    "open": _Call(2, None, "open", "Pf"),
    "creat": _Call(85, None, "open", "P"),
    "openat": _Call(257, 56, "open", "dPf"),
    "mkdir": _Call(83, None, "create", "p"),
    "mkdirat": _Call(258, 34, "create", "dp"),
    "mknod": _Call(133, None, "create", "p"),
    "mknodat": _Call(259, 33, "create", "dp"),
    "symlink": _Call(88, None, "create", "_p"),
    "symlinkat": _Call(266, 36, "create", "_dp"),
    "link": _Call(86, None, "link", "Pp"),
    "linkat": _Call(265, 37, "link", "dPdp"),
    "rename": _Call(82, None, "rename", "pp"),
    "renameat": _Call(264, 38, "rename", "dpdp"),
    "renameat2": _Call(316, 276, "rename", "dpdpf"),
    "rmdir": _Call(84, None, "remove", "p"),
    "unlink": _Call(87, None, "remove", "p"),
    "unlinkat": _Call(263, 35, "remove", "dp"),
    "truncate": _Call(76, 45, "truncate", "P"),
    "chmod": _Call(90, None, "attributes", "P"),
    "fchmod": _Call(91, 52, "attributes", "d"),
    "fchmodat": _Call(268, 53, "attributes", "dP"),
    "chown": _Call(92, None, "attributes", "P"),
    "fchown": _Call(93, 55, "attributes", "d"),
    "lchown": _Call(94, None, "attributes", "p"),
    "fchownat": _Call(260, 54, "attributes", "dP"),
    "utime": _Call(132, None, "attributes", "P"),
    "utimes": _Call(235, None, "attributes", "P"),
    "futimesat": _Call(261, None, "attributes", "dP"),
    "utimensat": _Call(280, 88, "attributes", "dP"),
}
_UNAVAILABLE = (425, 437, 452)
"""io_uring_setup, openat2 and fchmodat2. Programs fall back on the older calls, as they must on older kernels."""
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
"""The architecture's audit number, and the number of `seccomp`."""

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_KEEP_SPECULATION, _NEW_LISTENER, _WAIT_KILLABLE, _PR_SET_NO_NEW_PRIVS, _AT_FDCWD = 4, 8, 32, 38, -100
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103


def install() -> int:
    """Filter this process and its children for good. Once the resulting listener is closed, their writes all fail."""
    system = os.uname()
    version = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if system.machine not in _MACHINES or version < (5, 9):
        raise OSError(errno.ENOSYS, "no seccomp notifications")
    architecture, seccomp = _MACHINES[system.machine]
    ask, allow, refuse = ((_RETURN, 0, 0, verdict) for verdict in (_ASK, _ALLOW, _NO_SUCH_CALL))
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), refuse, (_LOAD, 0, 0, 0)]
    for number in _UNAVAILABLE:
        program += [(_IF_EQUAL, 0, 1, number), refuse]
    for number, call in _calls().items():
        body = [ask]
        if call.action == "open" and "f" in call.arguments:
            writes = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
            body = [(_LOAD, 0, 0, 16 + 8 * call.arguments.index("f")), (_IF_ANY_BIT, 0, 1, writes), ask, allow]
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    flags = _KEEP_SPECULATION | _NEW_LISTENER | (_WAIT_KILLABLE if version >= (5, 19) else 0)
    libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    return libc("syscall", seccomp, 1, flags, struct.pack("HP", len(program), ctypes.addressof(code)))


def _calls() -> dict[int, _Call]:
    return {number: call for call in _CALLS.values() if (number := getattr(call, os.uname().machine)) is not None}


@dataclass(frozen=True)
class Request:
    """A system call that waits for an answer."""

    listener: int
    id: int
    thread: int
    call: _Call
    values: tuple[int, ...]

    @classmethod
    def receive(cls, listener: int) -> "Request":
        fcntl.ioctl(listener, _RECEIVE, notification := bytearray(80))
        identity, thread, _, number, _, _, *values = struct.unpack("QIIiIQ6Q", notification)
        return cls(listener, identity, thread, _calls()[number], tuple(values))

    @property
    def flags(self) -> int:
        if "f" in self.call.arguments:
            return self.values[self.call.arguments.index("f")]
        return os.O_WRONLY | os.O_CREAT | os.O_TRUNC if self.call.action == "open" else 0

    def paths(self) -> list[str]:
        """The files that the call names, as absolute paths without symbolic links to folders."""
        process, paths = f"/proc/{self.thread}", []
        start = f"{process}/cwd"
        for kind, value in zip(self.call.arguments, self.values, strict=False):
            if kind == "d":
                descriptor = ctypes.c_int(value).value
                start = f"{process}/cwd" if descriptor == _AT_FDCWD else f"{process}/fd/{descriptor}"
            elif kind in "pP":
                with open(f"{process}/mem", "rb", buffering=0) as memory:
                    name = os.fsdecode(os.pread(memory.fileno(), 4096, value).partition(b"\0")[0]) if value else ""
                name = re.sub(r"^/proc/(thread-)?self(?=/)|^/dev(?=/fd/)", process, name)
                folder, last = os.path.split(os.path.join(start, name).rstrip("/"))
                follows = kind == "P" or last in (".", "..")
                paths.append(
                    os.path.realpath(f"{folder}/{last}") if follows else os.path.join(os.path.realpath(folder), last)
                )
        return paths or [os.path.realpath(start)]

    def answer(self, result: int | None) -> None:
        """Let the call go ahead (None), or have it return `result` in its place, which if negative is an errno."""
        value = result or 0
        with contextlib.suppress(FileNotFoundError):  # The caller was killed meanwhile.
            response = struct.pack("QqiI", self.id, max(value, 0), min(value, 0), result is None)
            fcntl.ioctl(self.listener, _SEND, response)

    def give(self, descriptor: int) -> int:
        """Duplicate a descriptor of ours into the caller. The result is its number there."""
        addition = bytearray(struct.pack("QIIII", self.id, 0, descriptor, 0, self.flags & os.O_CLOEXEC))
        return fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, addition)
