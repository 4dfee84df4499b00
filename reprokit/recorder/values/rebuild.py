"""What a snapshot's pickle calls when it is opened. Stored recordings hold these names."""

from __future__ import annotations

import copy
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from reprokit.compat import static
from reprokit.model.errors import Unsupported


class LeftOut:
    """Stands for an object that a snapshot cannot hold. A replay that uses it fails, and then proves nothing."""

    WHY = "it uses an object that cannot be copied out of the program, such as a file, a socket or a thread"


class Withheld(LeftOut):
    """Stands for a value that a snapshot does not give away. It would not do to find it merely unequal."""

    __hash__ = object.__hash__

    def _refuse(self, *_: Any) -> Any:
        raise Unsupported("it reads a value that may be a secret, and so was not copied out of the program")

    __eq__ = __str__ = __format__ = __bool__ = __len__ = __contains__ = __add__ = __radd__ = __call__ = _refuse

    def __getattr__(self, name: str) -> Any:
        return self._refuse() if hasattr(str, name) else object.__getattribute__(self, name)


@dataclass(frozen=True)
class Export:
    """How a model was exported. A snapshot of a call holds this, so that a replay can export it again."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    inductor_configs: dict[str, Any] | None = None  # not None for AOTInductor


@dataclass
class AfterEarlierCalls:
    """What a package should compute: its model, with the packaged buffers as the earlier calls left them."""

    model: Any
    buffers: dict[str, torch.Tensor]
    calls: list[tuple[Any, dict[str, Any]]]

    def as_packaged(self) -> Any:
        model = copy.deepcopy(self.model)
        for name, buffer in self.buffers.items():
            model.get_buffer(name).copy_(buffer)
        return model

    def after_them(self, function: Callable[..., Any]) -> Callable[..., Any]:
        for args, kwargs in copy.deepcopy(self.calls):
            function(*args, **kwargs)
        return function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.after_them(self.as_packaged())(*args, **kwargs)


_local_modules: dict[tuple[Any, ...], types.ModuleType] = {}
_displaced: dict[str, types.ModuleType | None] = {}  # what sys.modules had under their names


def local_module(name: str, file: str | None, package: str | None) -> types.ModuleType:
    """Make an empty module in the place of one of the user's, once. Loading a snapshot fills it."""
    if (name, file, package) not in _local_modules:
        _displaced.setdefault(name, sys.modules.get(name))
        module = sys.modules[name] = _local_modules[name, file, package] = types.ModuleType(name)
        vars(module).update({"__file__": file} if file else {}, __package__=package)
    return _local_modules[name, file, package]


def forget_local_modules() -> None:
    for name, before in _displaced.items():
        sys.modules.pop(name, None)
        sys.modules.update({name: before} if before else {})
    _displaced.clear()
    _local_modules.clear()


def blank(kind: type, *arguments: Any) -> Any:
    """Make an object without running any code of its class."""
    return static.native_base(kind).__new__(kind, *arguments)  # type: ignore[call-overload]


def fill(made: Any, state: tuple[Any, dict[str, Any], dict[str, Any]]) -> None:
    (arguments, attributes, slots), base = state, static.native_base(type(made))
    if base is OrderedDict:  # whose constructor would call the subclass's __setitem__
        for key, item in arguments[0].items():
            OrderedDict.__setitem__(made, key, item)
    elif arguments:
        base.__init__(made, *arguments)  # type: ignore[misc]
    static.namespace(made).update(attributes)
    members = static.slot_members(type(made))
    for name, item in slots.items():
        if name in members:
            members[name].__set__(made, item)
        else:  # cloudpickle makes a class again without its slots
            static.namespace(made)[name] = item


def made_again(make: Callable[..., Any], arguments: Any, requires_grad: bool, is_parameter: bool) -> torch.Tensor:
    """Make a sparse tensor, or one of a subclass, from plain ones."""
    tensor = make(*arguments).detach()
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def sparse_tensor(parts: Any, shape: Any, layout: torch.layout, is_coalesced: bool) -> torch.Tensor:
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, shape, is_coalesced=is_coalesced)
    return torch.sparse_compressed_tensor(*parts, shape, layout=layout)


def _compiled_by(compiler: Any, inner: Any) -> Any:
    return compiler(inner)
