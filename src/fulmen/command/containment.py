"""Keeping the writes of a program under `fulmen verify` inside a scratch folder.

The program works in a mirror of its folder, where what is large is a link. Before Python writes through such a link,
an audit hook puts a copy in its place, and it refuses any write elsewhere. On Linux the kernel refuses the rest: what
compiled libraries and other programs would write. This module imports no torch, since every Python child loads it.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

_COPIED_BYTES, _MOST_ENTRIES, _DEPTH = 2**20, 200, 3
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# For each audit event, the places among its arguments of a path that it changes and of that path's folder descriptor.
_CHANGES_ENTRY = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.rename": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
    "os.link": [(1, 3)],
}
_CHANGES_FILE = ("os.truncate", "os.chmod", "os.chown", "os.utime", "os.link", "shutil.rmtree", "sqlite3.connect")
_STARTS_PROGRAM = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.spawn")
_HARMLESS_PROGRAMS = ("python", "uname", "ldconfig", "lscpu", "sysctl", "nvidia-smi", "nvcc", "gcc", "g++", "clang")
_STARTER = """import sys
from importlib.machinery import PathFinder
from fulmen.command.containment import Guard

sys.addaudithook(Guard(*{arguments!r}))
if spec := PathFinder.find_spec("sitecustomize", [it for it in sys.path if it != {folder!r}]):
    spec.loader.exec_module(sys.modules[__name__])
"""


def mirror(source: Path, root: Path) -> Path:
    """Make a folder's mirror below `root`, and return it. What lies above the folder is there too, as links."""
    target = root.joinpath(*source.parts[1:])
    target.mkdir(parents=True)
    for real, twin in zip(source.parents, target.parents, strict=False):
        _link_entries(str(real), str(twin))
    _copy_small(source, target, 0)
    return target


def _copy_small(source: Path, target: Path, depth: int) -> None:
    for entry in source.iterdir():
        with contextlib.suppress(OSError):
            if entry in target.parents:
                continue
            if entry.is_file() and entry.stat().st_size <= _COPIED_BYTES:
                shutil.copy2(entry, target / entry.name)
            elif entry.is_dir() and depth < _DEPTH and entry.name[0] != "." and len(os.listdir(entry)) <= _MOST_ENTRIES:
                (target / entry.name).mkdir()
                _copy_small(entry, target / entry.name, depth + 1)
            else:
                (target / entry.name).symlink_to(entry)


def _link_entries(source: str, target: str) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(source):
            with contextlib.suppress(FileExistsError):
                os.symlink(os.path.join(source, name), os.path.join(target, name))


def process_options(scratch: Path, variables: dict[str, str]) -> dict[str, Any]:
    """The arguments for `Popen` that contain a program and all that it starts."""
    home, work = Path.home(), Path.cwd()
    caches = [os.environ.get(name) for name in ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")]
    places = [Path(it).resolve() for it in (*caches, home / ".cache", home / ".triton", home / ".nv") if it]
    shared = [it for it in (*places, Path("/dev"), Path("/proc")) if it.is_dir()]
    writable = [str(scratch), *(str(it) for it in shared if not work.is_relative_to(it) or it == Path("/dev"))]
    site, temporary, version = scratch / "site", scratch / "tmp", _landlock_version()
    for folder in (site, temporary):
        folder.mkdir(exist_ok=True)
    starter = _STARTER.format(arguments=(writable, str(work), version > 0), folder=str(site))
    (site / "sitecustomize.py").write_text(starter, encoding="utf-8")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    ours = {"PYTHONPATH": path, "TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"}
    restrict = functools.partial(_restrict, version, writable) if version > 0 else None
    return {"env": os.environ | variables | ours, "preexec_fn": restrict}


# Linux's Landlock, which any user may turn on for a process and its children. Python has no module for it.

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38


def _system_call(number: int, *arguments: Any) -> int:
    words = [ctypes.c_long(it) if isinstance(it, int) else it for it in (number, *arguments)]
    return ctypes.CDLL(None).syscall(*words)


def _landlock_version() -> int:
    """0 if there is none. Version 1 would refuse every rename between folders, even in the scratch folder."""
    version = _system_call(_CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
    return version if version >= 2 else 0


def _restrict(version: int, writable: list[str]) -> None:
    # Bit 1 is writing a file, 4 to 13 are removing, making and moving entries, and 14 is truncating.
    rights = sum(1 << bit for bit in (1, *range(4, 14 if version == 2 else 15)))
    rules = _system_call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in writable:
        _system_call(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, os.open(folder, os.O_RDONLY)), 0)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if _system_call(_RESTRICT_SELF, rules, 0) != 0:
        raise OSError("the kernel would not restrict the program's writes")


class Guard:
    """The audit hook. `writable` begins with the scratch folder, and `work` is the real working folder."""

    def __init__(self, writable: list[str], work: str, kernel_guards: bool) -> None:
        self.writable, self.work, self.kernel_guards = [Path(it) for it in writable], Path(work), kernel_guards
        self.own, self.guards_torch = threading.local(), False

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & _WRITING or set(arguments[1] or "") & set("wax+"):
                self.prepare(arguments[0], keeps_content=not arguments[2] & os.O_TRUNC)
        elif (
            event == "import" and not self.guards_torch and "save" in getattr(sys.modules.get("torch"), "__dict__", ())
        ):
            self.guards_torch, names = True, vars(sys.modules["torch"])
            names["save"] = self._guarded(names["save"])  # it opens its file in C++
        elif event in _STARTS_PROGRAM and not self.kernel_guards:
            self._check_program(arguments[event == "os.spawn"] or arguments[1])
        elif event in _CHANGES_FILE and arguments[0] not in (":memory:", ""):
            self.prepare(arguments[0], keeps_content=True)
        for place, descriptor in _CHANGES_ENTRY.get(event, ()):
            if event != "os.mkdir" or not os.path.lexists(arguments[place]):
                self.prepare(_from(arguments[descriptor], arguments[place]), keeps_content=None)

    def _guarded(self, save: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(save)
        def guarded_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            self.prepare(f, keeps_content=False)
            save(obj, f, *args, **kwargs)

        return guarded_save

    def _check_program(self, command: Any) -> None:
        words = command if isinstance(command, (list, tuple)) else [command]
        if not os.path.basename(os.fsdecode(words[0])).lower().startswith(_HARMLESS_PROGRAMS):
            raise PermissionError(f"fulmen verify cannot tell what {words[0]!r} would write, so it is not started.")

    def prepare(self, path: Any, keeps_content: bool | None) -> None:
        """Make a change of this path harmless, or refuse it. None means that only its entry in a folder changes."""
        if not isinstance(path, (str, bytes, os.PathLike)) or getattr(self.own, "is_writing", False):
            return
        whole, self.own.is_writing = Path(os.path.abspath(os.fsdecode(path))), True
        try:
            for part in [*reversed(whole.parents), *([] if keeps_content is None else [whole])]:
                if (
                    part.is_symlink()
                    and self._in_scratch(part.parent.resolve())
                    and not self._in_scratch(part.resolve())
                ):
                    _detach(part, bool(keeps_content))
        finally:
            self.own.is_writing = False
        given = Path(os.fsdecode(path))  # `abspath` has dropped any "..", which the system takes after following links
        real = given.parent.resolve() / given.name if keeps_content is None else given.resolve()
        is_shared = any(map(real.is_relative_to, self.writable)) and not real.is_relative_to(self.work)
        if not (self._in_scratch(real) or is_shared):
            raise PermissionError(
                f"fulmen verify does not let the program change {real}. Give it a path within its working folder."
            )

    def _in_scratch(self, path: Path) -> bool:
        return path.is_relative_to(self.writable[0])


def _from(descriptor: int | None, path: Any) -> Any:
    """A path that is relative to an open folder. Where that cannot be told, `rmtree`'s own event was checked."""
    if descriptor in (None, -1):
        return path
    folder = f"/proc/self/fd/{descriptor}"
    return os.path.join(os.readlink(folder), os.fsdecode(path)) if os.path.islink(folder) else None


def _detach(link: Path, keeps_content: bool) -> None:
    """Put a folder of links, or a file of its own, in the place of a link to the real one."""
    real = link.resolve()
    with contextlib.suppress(FileNotFoundError, FileExistsError, IsADirectoryError):  # another rank is at it too
        link.unlink()
        if real.is_dir():
            link.mkdir()
            _link_entries(str(real), str(link))
        elif keeps_content:
            shutil.copyfile(real, link)
