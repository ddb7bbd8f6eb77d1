"""Imports modules one by one, and finds those that a rank has to import itself."""

import collections
import contextlib
import functools
import importlib
import os
import signal
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import PurePath
from typing import Any

from .fork_repairs import RANK_REPAIRS, RANK_VARIABLES, MainProxy
from .process_state import ProcessState

# Counts as an environment variable among what a module has read.
ARGV = "sys.argv"
_IMPORT_TIMEOUT_S = 120
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class _LeftOut(BaseException):
    """Not an ImportError, which the importer might take to mean that the module is missing."""


class ImportChecker:
    """A module that fails a check has already run, so the process is then of no use for forking ranks."""

    def __init__(
        self,
        root: str,
        launch_variables: set[str],
        left_out: dict[str, str],
        show: Callable[[str, int, bool], None],
    ) -> None:
        # The reason for each module. It is empty for one that only imports another of them.
        self.left_out = left_out
        self.is_clean = True
        self.loaded: dict[str, ModuleSpec] = {}
        # The environment variables that each module has read and set, and their last values.
        self.reads: dict[str, set[str]] = collections.defaultdict(set)
        self.writes: dict[str, set[str]] = collections.defaultdict(set)
        self.values: dict[str, str | None] = {}
        # To be called in each rank.
        self.repairs: list[Callable[[], None]] = []
        self._root, self._launch_variables, self._show = root, launch_variables, show
        self._stack: list[str] = []
        self._tried: set[str] = set()
        self._refusals = 0
        # New temporary folders. For a TemporaryDirectory, the calls that remove it and make another.
        self._folders: dict[str, tuple[Callable[[], None], Callable[[], None]] | None] = {}

    def load(self, name: str) -> None:
        if name in sys.modules or name in self._tried:
            return
        with self._watching(), contextlib.suppress(Exception, _LeftOut):
            importlib.import_module(name)

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out.setdefault(name, reason)
        self.is_clean = False

    def _load_checked(self, load: Callable[[ModuleSpec], Any], spec: ModuleSpec) -> Any:
        name = spec.name
        self._tried.add(name)
        if name in self.left_out or not _is_installed(spec, self._root):
            if self._stack:
                self.leave_out(name, f"is not installed, and {self._stack[-1]} imports it")
            self._refusals += 1
            raise _LeftOut
        before, refusals, folders = ProcessState(), self._refusals, set(self._folders)
        self._stack.append(name)
        self._show_progress()
        try:
            module = load(spec)
            problem = self._check(name, module, folders) or before.change()
        except BaseException as error:
            # The importer may expect the error, as it would in a rank.
            if self._refusals == refusals and len(self._stack) > 1:
                raise
            module, problem = None, f"raises {type(error).__name__}"
        finally:
            self._stack.pop()
            self._show_progress()
        if not problem and self._refusals == refusals:
            self.loaded[name] = spec
            return module
        self.leave_out(name, problem if problem and self._refusals == refusals else "")
        for each in [each for each in sys.modules if f"{each}.".startswith(f"{name}.")]:
            del sys.modules[each]
        self._refusals += 1
        raise _LeftOut

    def _check(self, name: str, module: Any, earlier_folders: set[str]) -> str | None:
        values = list(getattr(module, "__dict__", {}).values())
        for folder in set(self._folders) - earlier_folders:
            calls = self._folders.pop(folder)
            if not os.path.isdir(folder):
                continue
            is_named = any(type(each) is str and folder in each for each in values)
            if not calls or is_named or os.listdir(folder):
                return "makes a temporary folder"
            remove, make = calls
            remove()
            self.repairs.append(make)
        read = self.reads[name] & self._launch_variables
        if repair := RANK_REPAIRS.get(name):
            repair(module)  # Raises for a version that it does not fit.
            self.repairs.append(functools.partial(repair, module))
            read -= RANK_VARIABLES
        if any(type(each) is dict and "TORCHELASTIC_RUN_ID" in each for each in values):
            return "keeps a copy of the environment"
        return f"reads {min(read)}" if read else None

    def _show_progress(self) -> None:
        # The alarm ends the process, and the fork server then leaves out the module that was shown.
        signal.alarm(_IMPORT_TIMEOUT_S if self._stack else 0)
        self._show(self._stack[-1] if self._stack else "", len(self._tried), self.is_clean)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        bootstrap: Any = sys.modules["importlib._bootstrap"]
        mkdtemp, init = tempfile.mkdtemp, tempfile.TemporaryDirectory.__init__

        def watched_mkdtemp(*args: Any, **kwargs: Any) -> Any:
            self._folders[os.fsdecode(folder := mkdtemp(*args, **kwargs))] = None
            return folder

        def watched_init(folder: Any, *args: Any, **kwargs: Any) -> None:
            init(folder, *args, **kwargs)
            self._folders[folder.name] = (folder.cleanup, functools.partial(init, folder, *args, **kwargs))

        patches = (
            # Every import of a module that is not yet loaded passes through this function.
            (bootstrap, "_load_unlocked", functools.partial(self._load_checked, bootstrap._load_unlocked)),
            (tempfile, "mkdtemp", watched_mkdtemp),
            (tempfile.TemporaryDirectory, "__init__", watched_init),
            (os.environ, "__class__", _watched_environment(self._note_read, self._note_write, self._stack)),
            (sys, "argv", _watched_list(sys.argv, functools.partial(self._note_read, ARGV))),
        )
        with contextlib.ExitStack() as undo:
            for owner, name, value in patches:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = MainProxy("__main__")
            yield

    def _note_read(self, variable: str) -> None:
        if self._stack:
            self.reads[self._stack[-1]].add(variable)

    def _note_write(self, variable: str, value: str | None) -> None:
        if self._stack:
            self.writes[self._stack[-1]].add(variable)
            self.values[variable] = value


def _is_installed(spec: ModuleSpec, root: str) -> bool:
    """Whether the module is Python's, Outlast's or an installed package's, and not the user's own."""
    if spec.name.startswith("outlast."):
        return True
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    for path in (PurePath(os.path.abspath(str(place))) for place in places):
        # The script's folder may hold a venv, or lie in one.
        below_root = path.relative_to(root) if path.is_relative_to(root) else path
        is_standard = path.is_relative_to(_standard_library()) and not _PACKAGE_FOLDERS & {*path.parts}
        if not (is_standard or _PACKAGE_FOLDERS & {*below_root.parts}):
            return False
    return True


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib")


def _watched_environment(
    on_read: Callable[[str], None], on_write: Callable[[str, str | None], None], stack: list[str]
) -> type:
    listed: dict[str, str] = {}

    class Watched(os._Environ):  # pyright: ignore[reportMissingTypeArgument]
        def __iter__(self) -> Iterator[str]:
            # A module that goes through all variables is taken to want those with its name, as fsspec does.
            prefix = "".join(stack[-1:]).partition(".")[0].upper() + "_"
            for name in super().__iter__():
                if not name.startswith(prefix):
                    listed[name] = name
                yield name

        def __getitem__(self, name: str) -> str:
            if listed.get(name) is not name:
                on_read(name)
            return super().__getitem__(name)

        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, value)
            on_write(name, value)

        def __delitem__(self, name: str) -> None:
            super().__delitem__(name)
            on_write(name, None)

    return Watched


def _watched_list(items: list[str], on_read: Callable[[], None]) -> list[str]:
    def watched(name: str) -> Callable[..., Any]:
        def method(self: list[str], *args: Any) -> Any:
            if args != (0,):  # The script's name is the same in all ranks.
                on_read()
            return getattr(list, name)(self, *args)

        return method

    names = ("__getitem__", "__iter__", "__contains__", "__len__", "index")
    return type("Watched", (list,), {name: watched(name) for name in names})(items)
