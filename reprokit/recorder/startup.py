"""What a process of the user's program does as it starts: note the files that it changes, and wait for torch.

Nothing here imports torch, so the program's own settings and imports come first, as they would without reprokit.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import importlib.util
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from time import monotonic
from typing import TYPE_CHECKING, Any

from reprokit.model.paths import CHANGING_EVENTS, INBOX, OUTPUT_FILES, WRITABLE, WRITING, belongs_to_a_tool, is_inside
from reprokit.recorder import pristine

if TYPE_CHECKING:
    from reprokit.recorder.recorder import Recorder

_MOST_FILES = 1000  # that one process notes
# A program may hold these before there is a recorder, or while their module is what imports Dynamo.
_ENTRIES = (
    ("torch.export", "export"),
    ("torch._inductor", "aoti_compile_and_package"),
    ("torch._inductor.package", "load_package"),  # which aoti_load_package calls
    ("torch._inductor", "standalone_compile"),
    ("torch._inductor", "compile"),
)

installed_path: list[str] = []  # sys.path before the program adds to it
_inbox = ""
_marks: list[mmap.mmap] = []
_noted: set[str] = set()
_rank_files: dict[int, int] = {}  # the descriptor, by process


def start(make: Callable[[str, list[str]], Recorder]) -> None:
    """`make` gets the inbox and `installed_path`."""
    global _inbox
    if _inbox or not os.path.isdir(inbox := os.environ.get(INBOX, "")):
        return
    _inbox, installed_path[:] = inbox, filter(None, sys.path)
    if "REPROKIT_REDIRECT" in os.environ:
        from reprokit.recorder import redirect

        redirect.install()
    with contextlib.suppress(OSError, ValueError), open(os.path.join(inbox, "plan.pickle"), "rb") as plan:
        # The supervisor tells an observed process by this mapping, which a fork keeps and an exec does not.
        _marks.append(mmap.mmap(plan.fileno(), 1, access=mmap.ACCESS_READ))
    sys.addaudithook(_audit)
    if writable := os.environ.get(WRITABLE):
        _as_a_second_run(writable)
    after_import("torch", _watch_saving)
    after_import("torch.distributed.distributed_c10d", _watch_joining)
    watch_the_compiler(lambda: make(_inbox, installed_path), functools.partial(_note, "problem"))


def watch_the_compiler(make: Callable[[], Recorder], on_problem: Callable[[str], None]) -> None:
    """Install a recorder as soon as the process imports Dynamo."""
    pristine.take_new_modules(is_late=True)
    pristine.is_watched = True
    _hook.install()
    for module, name in _ENTRIES:
        after_import(module, functools.partial(_load_the_compiler_first, module, name))
    after_import("torch._dynamo", functools.partial(_install_recorder, make, on_problem))


def stop_watching() -> None:
    _hook.callbacks.clear()
    pristine.is_watched = False
    with contextlib.suppress(ValueError):
        sys.meta_path.remove(_hook)
    while _recorders:
        _recorders.pop().patches.close()


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Call back once the module has run. Callbacks for one module come in the order in which they were given."""
    if name in sys.modules:
        return callback()
    _hook.callbacks.setdefault(name, []).append(callback)
    return _hook.install()


def forget(name: str, callback: Callable[[], None]) -> None:
    """Take back an `after_import` that has not come to pass."""
    with contextlib.suppress(KeyError, ValueError):
        _hook.callbacks[name].remove(callback)
    if not (pristine.is_watched or any(_hook.callbacks.values())) and _hook in sys.meta_path:
        sys.meta_path.remove(_hook)


class _AfterImport:
    """A finder that leaves the finding to the others. There is one, since a loader takes only one hook."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[], None]]] = {}
        self._is_inside_torch = False
        self._finding: set[str] = set()

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def _enters_torch(self, name: str) -> bool:
        return pristine.is_watched and not self._is_inside_torch and name.partition(".")[0] == "torch"

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not (name in self.callbacks or self._enters_torch(name)) or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "__dict__") and not isinstance(spec.loader, type):
            spec.loader.exec_module = functools.partial(self._execute, name, spec.loader)
        return spec

    def _execute(self, name: str, loader: Any, module: Any) -> None:
        del loader.exec_module
        with self._noting_torch(module) if self._enters_torch(name) else contextlib.nullcontext():
            loader.exec_module(module)
            for callback in self.callbacks.pop(name, ()):
                callback()

    @contextlib.contextmanager
    def _noting_torch(self, module: Any) -> Iterator[None]:
        self._is_inside_torch = True
        try:
            with pristine.torch_importing(module):
                yield
        finally:
            self._is_inside_torch = False


_hook = _AfterImport()


def _as_a_second_run(writable: str) -> None:
    from reprokit.recorder import private_copies

    def with_the_compiler() -> None:
        from reprokit import compat

        private_copies.hide_from_dynamo()
        compat.caches.without_shape_profiles()

    private_copies.install(tuple(writable.split(os.pathsep)))
    after_import("torch", private_copies.divert_torch_save)
    after_import("torch._dynamo", with_the_compiler)


def _load_the_compiler_first(module_name: str, name: str) -> None:
    """The recorder comes with Dynamo, which this function imports only once it has been called."""
    module = sys.modules[module_name]
    function = getattr(module, name)

    @functools.wraps(function)
    def loading(*args: Any, **kwargs: Any) -> Any:
        importlib.import_module("torch._dynamo")
        watching = recorder()
        return watching.around_entry(name, function, args, kwargs) if watching else function(*args, **kwargs)

    setattr(module, name, loading)


def _install_recorder(make: Callable[[], Recorder], on_problem: Callable[[str], None]) -> None:
    try:
        from reprokit import compat

        compat.dynamo.never_compile(_audit, _AfterImport.find_spec, _AfterImport._execute)
        recorder = make()
        recorder.install().__enter__()
        os.register_at_fork(after_in_child=recorder.start_anew_in_fork)
        _recorders.append(recorder)
    except Exception as error:  # the program goes on unobserved, and the supervisor says why
        on_problem(f"{sys.executable} cannot be observed ({type(error).__name__}: {error})")


_recorders: list[Recorder] = []


def recorder() -> Recorder | None:
    return _recorders[0] if _recorders else None


def _watch_saving() -> None:
    """torch.save opens its file in C++, which raises no audit event."""
    with contextlib.suppress(KeyError, AttributeError):
        writer = sys.modules["torch.serialization"]._open_zipfile_writer_file
        opening = writer.__init__

        def noting(self: Any, name: Any) -> None:
            _audit("open", (name, "wb", os.O_WRONLY))
            opening(self, name)

        writer.__init__ = noting


def _watch_joining() -> None:
    c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    update = c10d._update_default_pg

    def noting(group: Any) -> None:
        update(group)
        if group is not None and os.getpid() not in _rank_files:
            with contextlib.suppress(OSError, AttributeError):
                unfinished = os.path.join(_inbox, f".rank-{os.getpid()}")
                file = _rank_files[os.getpid()] = os.open(unfinished, os.O_WRONLY | os.O_CREAT)
                fcntl.lockf(file, fcntl.LOCK_EX)  # which a data loader's workers do not inherit
                os.write(file, b"%d\n" % group.rank())
                os.rename(unfinished, os.path.join(_inbox, f"rank-{os.getpid()}"))

    c10d._update_default_pg = noting


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        _note_file("changed" if args[2] & WRITING else "opened", args[0])
    elif event == "sys.excepthook" and (file := _rank_files.get(os.getpid())):
        with contextlib.suppress(Exception):
            error = f"{args[1].__name__}: {args[2]}".partition("\n")[0][:300]
            os.write(file, f"{monotonic()} {error}".encode(errors="replace"))
    elif event in ("os.remove", "os.rmdir") and args[1] != -1:
        pass  # shutil.rmtree names files relative to an open folder, and has an event of its own
    elif event in CHANGING_EVENTS:
        for position in CHANGING_EVENTS[event]:
            _note_file("changed", args[position], must_be_new=event == "os.mkdir")


def _note_file(how: str, file: Any, must_be_new: bool = False) -> None:
    if not isinstance(file, str | bytes | os.PathLike):
        return
    with contextlib.suppress(OSError, ValueError):  # the current folder is gone, or the name is invalid
        name = os.path.basename(file := os.fsdecode(file))
        if how == "opened" and name.endswith(".pyc") and (source := name.partition(".")[0] + ".py") in OUTPUT_FILES:
            name, file = source, os.path.join(os.path.dirname(os.path.dirname(file)), source)
        if (how == "opened" and name not in OUTPUT_FILES) or (must_be_new and os.path.lexists(file)):
            return
        path = os.path.abspath(file)
        if not (belongs_to_a_tool(path) or is_inside(path, _inbox)) and (how == "opened" or len(_noted) < _MOST_FILES):
            _note(how, path)


def _note(what: str, text: str) -> None:
    if (entry := f"{what} {text}\0") not in _noted:
        _noted.add(entry)
        with contextlib.suppress(OSError), open(os.path.join(_inbox, f"files-{os.getpid()}"), "ab") as log:
            log.write(os.fsencode(entry))
