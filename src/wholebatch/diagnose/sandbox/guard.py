"""The sandbox without privileges: new files are made and later removed, and a change to an existing one is dropped."""

import contextlib
import errno
import fcntl
import hashlib
import os
import select
import shutil
import signal
import stat
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from wholebatch.diagnose.sandbox.seccomp import Request
from wholebatch.diagnose.sandbox.system import is_under, libc

_IN_CLOSE_WRITE, _IN_MOVED_TO, _IN_EXCL_UNLINK = 0x8, 0x80, 0x4000000


class Guard:
    def __init__(self, listener: int, scratch: Path, unprotected: Sequence[str]) -> None:
        self.refused: str | None = None
        """The existing database that the command wanted to open for writing."""
        self._listener, self._scratch, self._unprotected = listener, scratch, [*unprotected, str(scratch)]
        self._new = _NewFiles()
        self._removed: set[str] = set()

    def serve(self) -> None:
        """Answer the command's system calls until its last process has ended."""
        poll = select.poll()
        poll.register(self._listener, select.POLLIN)
        while poll.poll()[0][1] & select.POLLIN:
            try:
                request = Request.receive(self._listener)
            except (FileNotFoundError, InterruptedError):
                continue
            try:
                request.answer(self._decide(request, *request.paths()))
            except OSError as error:
                request.answer(-(error.errno or errno.EIO))

    def clean_up(self) -> None:
        self._new.remove()

    def _decide(self, request: Request, path: str, target: str = "") -> int | None:
        action = request.call.action
        if action in ("link", "rename"):
            return self._move(request, path, target)
        if is_under(path, self._unprotected):
            return None
        if not self._is_protected(path):
            opens = not request.flags & os.O_EXCL if os.path.lexists(path) else request.flags & os.O_CREAT
            if action == "create" or (action == "open" and opens):
                self._new.add(path, writes=int(request.flags & os.O_ACCMODE != os.O_RDONLY))
            return None
        if action == "open":
            return self._open(request, path)
        if action == "remove":
            self._removed.add(path)
        return -errno.EEXIST if action == "create" and not is_under(path, self._removed) else 0

    def _is_protected(self, path: str) -> bool:
        return not is_under(path, self._unprotected) and os.path.lexists(path) and path not in self._new

    def _open(self, request: Request, path: str) -> int | None:
        """Whoever opens an existing file for writing gets a copy."""
        flags = request.flags
        if not os.path.isfile(path):
            return None
        if flags & os.O_EXCL and not is_under(path, self._removed):
            return -errno.EEXIST
        if flags & os.O_ACCMODE == os.O_RDONLY and not flags & os.O_TRUNC:
            return None
        copy = self._scratch / hashlib.sha256(os.fsencode(path)).hexdigest()
        if not (copy.exists() or flags & (os.O_TRUNC | os.O_EXCL)):
            with open(path, "rb") as file:
                # Its journal would lie beside the original, where the next program to open that would apply it.
                if file.read(16) == b"SQLite format 3\0":
                    self.refused = path
                    return -errno.EROFS
            shutil.copyfile(path, copy)
        descriptor = os.open(copy, flags & (os.O_ACCMODE | os.O_APPEND | os.O_TRUNC) | os.O_CREAT)
        try:
            return request.give(descriptor)
        finally:
            os.close(descriptor)

    def _move(self, request: Request, source: str, target: str) -> int | None:
        renames, existing = request.call.action == "rename", self._is_protected(source)
        if not os.path.lexists(source):
            return -errno.ENOENT
        if os.path.lexists(target) and (request.flags or not renames) and not is_under(target, self._removed):
            return -errno.EEXIST
        # Programs copy a file that cannot cross devices. Through a second link, an existing one could be changed.
        if (existing and not renames) or is_under(source, self._unprotected) != is_under(target, self._unprotected):
            return -errno.EXDEV
        if not (existing or self._is_protected(target)):
            if not is_under(target, self._unprotected):
                self._new.add(target, writes=self._new.take_writes(source) + 1 if renames else 0)
            return None
        if existing:
            self._removed.add(source)
            self._new.remove_tree(target)
            if not os.path.lexists(target) and not is_under(target, [source]):
                self._mirror(source, target)
        elif renames:
            self._new.remove_tree(source)
        return 0

    def _mirror(self, source: str, target: str) -> None:
        """What stands for a renamed file or folder: symbolic links, through which it can be read but not changed."""
        self._new.add(target, writes=0)
        if os.path.islink(source) or not os.path.isdir(source):
            os.symlink(source, target)
            return
        os.mkdir(target)
        for name in os.listdir(source):
            self._mirror(os.path.join(source, name), os.path.join(target, name))


class _NewFiles:
    """The files and folders that the command made, known by their folder's inode, since folders get renamed.

    A real run beside it may come to write the same name. So each has a count of the writes that the command has begun,
    less those that inotify has seen end, and one whose count is negative is no longer the command's.
    """

    def __init__(self) -> None:
        self._inotify = libc("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._watched: dict[int, tuple[int, int]] = {}
        self._writes: dict[tuple[tuple[int, int], str], int] = {}
        self._folders: dict[str, tuple[os.stat_result, set[str]]] = {}
        """The existing folders that got a new entry, as they were before."""

    def __contains__(self, path: str) -> bool:
        self._read_events()
        if Path(path).is_socket():  # `bind` makes these unseen.
            path = os.path.dirname(path)
        return self._writes.get(_key(path), -1) >= 0

    def add(self, path: str, writes: int) -> None:
        self._read_events()
        folder, key = os.path.dirname(path), _key(path)
        if folder not in self._folders and folder not in self:
            self._folders[folder] = os.stat(folder), set(os.listdir(folder))
        with contextlib.suppress(OSError):  # A user has only so many watches.
            watch = libc("inotify_add_watch", self._inotify, folder, _IN_CLOSE_WRITE | _IN_MOVED_TO | _IN_EXCL_UNLINK)
            self._watched[watch] = key[0]
        self._writes[key] = max(self._writes.get(key, 0), 0) + writes

    def take_writes(self, path: str) -> int:
        """A file may be renamed while it is open, and is then closed under its new name."""
        writes, self._writes[_key(path)] = self._writes.get(_key(path), 0), 0
        return writes

    def remove(self) -> None:
        processes = psutil.process_iter(["open_files"]) if self._folders else ()
        busy = [file.path for process in processes for file in process.info["open_files"] or () if file.mode != "r"]
        for folder, (before, names) in self._folders.items():
            with contextlib.suppress(OSError):
                for name in set(os.listdir(folder)):
                    self.remove_tree(os.path.join(folder, name), lambda path: path in busy or _has_writer(path))
                if set(os.listdir(folder)) == names:
                    os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))

    def remove_tree(self, path: str, is_busy: Callable[[str], bool] = lambda _: False) -> None:
        with contextlib.suppress(OSError):  # A folder stays if it has come to hold somebody else's file.
            if path not in self or is_busy(path):
                return
            if os.path.islink(path) or not os.path.isdir(path):
                os.unlink(path)
                return
            os.chmod(path, os.stat(path).st_mode | 0o700)
            for name in os.listdir(path):
                self.remove_tree(os.path.join(path, name), is_busy)
            os.rmdir(path)

    def _read_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while events := os.read(self._inotify, 1 << 16):
                start = 0
                while start < len(events):
                    watch, _, _, length = struct.unpack_from("iIII", events, start)
                    name, start = events[start + 16 : start + 16 + length].rstrip(b"\0"), start + 16 + length
                    if watch in self._watched and (key := (self._watched[watch], os.fsdecode(name))) in self._writes:
                        self._writes[key] -= 1


def _has_writer(path: str) -> bool:
    """A lease tells of writers that psutil cannot see, as in another container. NFS may refuse one for no reason."""
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode) or not os.major(status.st_dev):
        return False
    try:
        with open(path, "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # The default, SIGIO, would end us.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def _key(path: str) -> tuple[tuple[int, int], str]:
    folder = os.stat(os.path.dirname(path))
    return (folder.st_dev, folder.st_ino), os.path.basename(path)
