"""A snapshot of all that a call can reach, taken in the user's program and opened in a worker.

The user's own functions and classes go by value, since importing their modules would run them again. Tensors go to
the store. What belongs to the running process, such as a socket or a queue, is left out.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import io
import linecache
import marshal
import os
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch

from reprokit import compat
from reprokit.compat.static import is_a, namespace
from reprokit.model.errors import Unsupported
from reprokit.model.observation import RngState, Snapshot
from reprokit.model.origins import is_installed
from reprokit.protocol.store import Store
from reprokit.recorder.describing import Describer
from reprokit.recorder.reducing import has_foreign_hooks, is_trusted, reduce_by_layout
from reprokit.recorder.values.rebuild import LeftOut, _compiled_by, local_module, made_again, sparse_tensor
from reprokit.recorder.values.snapshot import FREED, LARGE_TENSOR, Snapshots, unrecordable_kind, unsupported_kind

_MOST_OBJECTS, _MOST_PICKLE_BYTES, _MOST_TENSOR_BYTES = 1_000_000, 2**28, 2**34
_OF_THE_PROCESS = (
    "multiprocessing",
    "subprocess",
    "socket",
    "ssl",
    "sqlite3",
    "tempfile",
    "mmap",
    "concurrent",
    "_pytest",
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_by_value_lock = threading.Lock()


class PickledCall:
    """Pickles at once, and leaves the tensors to be saved once their size is known."""

    def __init__(
        self,
        describer: Describer,
        callee: Any,
        args: Any,
        kwargs: dict[str, Any],
        export: Any,
        is_private: Callable[[str], bool] = lambda text: False,
    ) -> None:
        self._data = _LimitedBuffer()
        modules = describer.modules()
        self.copied_modules = {module.__name__ for module in modules}
        pickler = _Pickler(self._data, modules, is_private)
        numpy = sys.modules.get("numpy.random")
        with _by_value_lock:
            # The registry is cloudpickle's own, and the program may be using it too.
            added = [m for m in modules if m.__name__ not in cloudpickle.list_registry_pickle_by_value()]
            added = [m for m in added if sys.modules.get(m.__name__) is m]
            try:
                for module in added:
                    cloudpickle.register_pickle_by_value(module)
                pickler.dump((callee, args, kwargs, export, random.getstate(), numpy and numpy.get_state()))
                pickler.dump_surroundings(describer.cells(), is_a(callee, torch.nn.Module))
                self.tensors, self._addresses = pickler.tensors, pickler.addresses()
            finally:
                pickler.let_go()
                for module in added:
                    cloudpickle.unregister_pickle_by_value(module)
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors) + self._data.tell()
        if self.nbytes > _MOST_TENSOR_BYTES:
            raise Unsupported(f"it reaches more than {_MOST_TENSOR_BYTES >> 30} GB of tensors")

    def save(self, store: Store, rng: RngState, exact: bool) -> Snapshot:
        snapshots = Snapshots(store)
        snapshots.expect(self.tensors)
        tensors = tuple(map(snapshots.take, self.tensors))
        return Snapshot(store.put(self._data.getbuffer()), tensors, rng, exact, self._addresses)


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_PICKLE_BYTES:
            raise Unsupported(f"it reaches more than {_MOST_PICKLE_BYTES >> 20} MB of Python objects")
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, modules: list[types.ModuleType], is_private: Callable[[str], bool]) -> None:
        super().__init__(file)
        self._is_private = is_private
        self._words: set[str] = set()  # the names and strings in what is pickled, any of which may name an attribute
        self._unread: dict[types.ModuleType, set[str]] = {}  # the attributes of reached modules that are not pickled
        self._has_hooks: dict[type, bool] = {}
        self.tensors: list[torch.Tensor] = []
        self._positions: dict[int, int] = {}
        self._modules = {id(module): module for module in modules}
        self._objects = 0
        self._cells: dict[int, types.CellType] = {}
        # cloudpickle gives all functions of a module one dict for their globals. This makes it the module's own.
        self._namespaces: dict[int, tuple[Any, ...]] = {}
        for module in modules:
            marker = self.globals_ref[id(vars(module))] = {"__name__": module.__name__}
            self._namespaces[id(marker)] = ("globals", *_identity(module))

    def dump_surroundings(self, cells: list[str], of_a_model: bool) -> None:
        """Add gradients, the attributes of tensors and modules, and what it takes to find the user's source.

        What has accumulated in a model's parameters is as large as they are, and stays unless its code names `grad`.
        """

        def gradient(tensor: torch.Tensor) -> torch.Tensor | None:
            is_unread = of_a_model and "grad" not in self._words and tensor.nbytes >= LARGE_TENSOR
            return tensor.grad if tensor.is_leaf and not is_unread else None

        done = 0
        while (read := self._newly_read()) or done < len(self.tensors):  # each batch may reach more
            batch, done = self.tensors[done:], len(self.tensors)
            self.dump(read + [(t, gradient(t), vars(t)) for t in batch if vars(t) or gradient(t) is not None])
        self.dump([(module, None, dict.fromkeys(names, _WITHHELD)) for module, names in self._unread.items()])
        self.dump(None)
        pickled = self.memo.copy()
        names = []
        for module in self._modules.values():
            held = vars(module).items()
            callables = {name: value for name, value in held if id(value) in pickled and callable(value)}
            imports = {name: namespace(value).get("__name__") for name, value in held if is_a(value, types.ModuleType)}
            # What a package vendors, as setuptools does, must not be empty when the replay imports that package.
            if callables or module in self._unread or not is_installed(vars(module).get("__file__") or ""):
                names.append((_identity(module), callables, imports))
        self.dump((names, {file: linecache.cache[file] for file in cells}))

    def _newly_read(self) -> list[tuple[Any, None, dict[str, Any]]]:
        """Return the attributes of modules that the call may read. The others, such as a token, stay at home."""
        read = {module: names & self._words for module, names in self._unread.items()}
        for module, names in read.items():
            self._unread[module] -= names
        return [
            (module, None, {name: vars(module)[name] for name in sorted(names)})
            for module, names in read.items()
            if names
        ]

    def let_go(self) -> None:
        """A pickler refers to itself, and would hold the program's objects until the next collection."""
        self.clear_memo()
        self.__dict__ = {}

    def persistent_id(self, value: Any) -> Any:
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise Unsupported(f"it reaches more than {_MOST_OBJECTS:,} Python objects")
        kind = type(value)
        if value is _COMPILER:
            return ("compiler",)
        if value is _WITHHELD:
            return ("withheld",)
        if kind is str or kind is bytes:
            self._words.update([value] if kind is str else ())
            return ("withheld",) if self._is_private(value if kind is str else value.decode("latin-1")) else None
        if kind is dict:
            return self._namespaces.get(id(value))
        if kind is types.CodeType:
            self._words.update(_words_in(value))
            return ("code", marshal.dumps(value))
        if str(kind.__module__).startswith("torch.distributed") and compat.distributed.needs_other_ranks(value):
            raise Unsupported(f"it reaches a {kind.__name__}, which needs the other ranks")
        if issubclass(kind, torch.Tensor):
            if unrecordable_kind(value):
                return ("left out",)
            if unsupported_kind(value) == FREED:
                return ("left out",)
            return None if unsupported_kind(value) else ("tensor", self._position_of(value))
        return None

    def _position_of(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._positions:
            self._positions[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._positions[id(tensor)]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._modules:
            self._unread[value] = {name for name in vars(value) if not name.startswith("__")}
            return local_module, _identity(value)
        if issubclass(kind, types.ModuleType) and sys.modules.get(name := namespace(value).get("__name__")) is value:
            return importlib.import_module, (name,)
        if value is os.environ:
            return getattr, (os, "environ")
        if kind is weakref.ref and is_a(target := value(), torch.Tensor):  # as recurrent layers have of their weights
            return weakref.ref, (target,)
        if issubclass(kind, torch.Tensor):
            return _from_plain_tensors(value)
        if kind is contextvars.ContextVar:
            with contextlib.suppress(LookupError):
                return functools.partial(contextvars.ContextVar, default=value.get()), (value.name,)
            return kind, (value.name,)
        if kind in (torch.cuda.Stream, torch.Stream) and value.device.type == "cuda":
            is_usual = value.stream_id in (0, torch.cuda.current_stream(value.device).stream_id)
            return (torch.cuda.current_stream if is_usual else torch.cuda.Stream), (value.device,)
        if kind in _LOCKS:
            return (threading.Lock if kind is _LOCKS[0] else threading.RLock), ()
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            is_output = not is_trusted(kind) or (not value.closed and value.writable())
            return (
                (open, (os.devnull, "w" if issubclass(kind, io.TextIOBase) else "wb")) if is_output else (LeftOut, ())
            )
        if (inner := compat.pickling.compiled_inside(value)) is not None:
            return _compiled_by, (_COMPILER, inner)
        if reduced := compat.pickling.reduce_torch_object(value):
            return reduced
        if kind is _CACHED_FUNCTION:
            return functools.cache, (value.__wrapped__,)
        if kind is types.FunctionType:
            return self._sharing_cells(value, super().reducer_override(value))
        if issubclass(kind, type) or (is_trusted(kind) and kind in self.dispatch_table):
            return super().reducer_override(value)
        if str(kind.__module__).partition(".")[0] in _OF_THE_PROCESS:
            return LeftOut, ()
        if kind not in self._has_hooks:
            self._has_hooks[kind] = has_foreign_hooks(kind)
        if self._has_hooks[kind]:
            return reduce_by_layout(value)
        try:
            return value.__reduce_ex__(self.proto)
        except Exception:
            return LeftOut, ()

    def _sharing_cells(self, function: types.FunctionType, reduced: Any) -> Any:
        """Let functions that share a variable share it in the replay too. cloudpickle gives each its own."""
        if reduced is NotImplemented or not function.__closure__:
            return reduced
        make, (*arguments, _), *rest = reduced
        cells = tuple(self._cells.setdefault(id(cell), types.CellType()) for cell in function.__closure__)
        return make, (*arguments, cells), *rest

    def addresses(self) -> dict[int, int]:
        real = {id(stand_in): address for address, stand_in in self._cells.items()}
        pickled = self.memo.copy().items()
        found = {at: real.get(key, key) for key, (at, value) in pickled if type(value) not in (str, bytes, tuple)}
        return found | {~at: id(tensor) for at, tensor in enumerate(self.tensors)}


_COMPILER = object()  # stands for what the replay compiles with
_WITHHELD = object()


def _words_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        for item in constant if type(constant) in (tuple, frozenset) else [constant]:
            yield from _words_in(item) if type(item) is types.CodeType else [item] if type(item) is str else ()


def _from_plain_tensors(tensor: torch.Tensor) -> Any:
    arguments: tuple[Any, ...]
    if parts := compat.tensors.sparse_parts(tensor):
        make, arguments = (
            sparse_tensor,
            (parts, tensor.shape, tensor.layout, tensor.is_sparse and tensor.is_coalesced()),
        )
    elif tensor.is_nested:
        make, arguments = (
            functools.partial(torch.nested.nested_tensor_from_jagged, **compat.tensors.jagged_parts(tensor)),
            (),
        )
    else:
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
        make, arguments = tensor.__tensor_unflatten__, (inner, context, tensor.shape, tensor.stride())
    return made_again, (make, arguments, tensor.requires_grad, isinstance(tensor, torch.nn.Parameter))


_CACHED_FUNCTION = type(functools.cache(len))


def _identity(module: types.ModuleType) -> tuple[Any, ...]:
    return module.__name__, vars(module).get("__file__"), vars(module).get("__package__")
