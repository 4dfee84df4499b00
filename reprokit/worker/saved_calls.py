"""Open the snapshot of a call that the user's program made."""

from __future__ import annotations

import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from reprokit import compat
from reprokit.model.observation import Snapshot
from reprokit.model.outcome import EXPORT
from reprokit.model.tensors import Recorded, Tensor
from reprokit.protocol.store import Store
from reprokit.recorder.values import rebuild, transforms
from reprokit.recorder.values.rebuild import AfterEarlierCalls, Export, LeftOut, Withheld, local_module
from reprokit.recorder.values.snapshot import LARGE_TENSOR, load
from reprokit.recorder.values.transfers import moved

# Where the modules that a snapshot of recording format 1 names are now.
_MOVED = {
    "reprokit.worker.saved_calls": rebuild.__name__,
    "reprokit.capture.pickling": rebuild.__name__,
    "reprokit.worker.compat.pickling": compat.pickling.__name__,
    "reprokit.worker.transforms": transforms.__name__,
}


@functools.cache
def _code(data: bytes) -> Any:
    """Load equal code as one object, so that Dynamo's cache serves later snapshots as it served later calls."""
    return marshal.loads(data)


@dataclass
class LoadedCall:
    callee: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    export: Export | None
    tensors: list[torch.Tensor]
    leaves: list[torch.Tensor]  # where the gradient of each tensor arrives
    addresses: dict[int, int]  # from the id of an object to the one that it had in the program
    objects: list[Any]


def load_call(snapshot: Snapshot, store: Store, compiler: Callable[[Any], Any]) -> LoadedCall:
    """Make the objects of a snapshot anew, and put Python's and NumPy's generators as they were.

    What the program had compiled, besides the callee, goes through `compiler`.
    """
    storages: dict[str | None, torch.Tensor] = {}
    leaves = [_restored(spec, storages, store) for spec in snapshot.tensors]
    with torch.enable_grad():
        tensors = [leaf if spec.leaf else leaf.clone() for leaf, spec in zip(leaves, snapshot.tensors, strict=True)]
    for at in (at for at, spec in enumerate(snapshot.tensors) if spec.is_dual):
        tangent = torch.randn(tensors[at].shape, generator=torch.Generator().manual_seed(at)).to(tensors[at])
        tensors[at] = torch.autograd.forward_ad.make_dual(tensors[at], tangent)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(_MOVED.get(module, module), name)

        def persistent_load(self, key: Any) -> Any:
            match key:
                case ("tensor", position):
                    return tensors[position]
                case ("globals", *identity):
                    return vars(local_module(*identity))
                case ("code", data):
                    return _code(data)
                case ("compiler",):
                    return compiler
                case ("withheld",):
                    return Withheld()
            return LeftOut()

    unpickler = Unpickler(io.BytesIO(store.get(snapshot.key)))
    callee, args, kwargs, export, python_state, numpy_state = unpickler.load()
    while (batch := unpickler.load()) is not None:
        for owner, gradient, attributes in batch:  # a tensor, or a module
            vars(owner).update(attributes)
            if isinstance(gradient, torch.Tensor):
                owner.grad = gradient
    names, notebook_cells = unpickler.load()
    linecache.cache.update(notebook_cells)
    for identity, _, _ in names:
        local_module(*identity)
    for identity, callables, modules in names:
        loaded = {name: sys.modules[module] for name, module in modules.items() if module in sys.modules}
        vars(local_module(*identity)).update(loaded | callables)
    _set_variables(snapshot)
    random.setstate(python_state)
    if numpy_state:
        importlib.import_module("numpy.random").set_state(numpy_state)
    made = unpickler.memo.copy()
    addresses = {id(made[at]): address for at, address in snapshot.addresses.items() if at in made}
    addresses.update((id(tensor), snapshot.addresses.get(~at, 0)) for at, tensor in enumerate(tensors))
    return LoadedCall(callee, args, kwargs, export, tensors, leaves, addresses, list(made.values()))


_replaced_variables: dict[str, str | None] = {}  # as they were before the last snapshot


def _set_variables(snapshot: Snapshot) -> None:
    for name, _ in snapshot.variables:
        _replaced_variables.setdefault(name, os.environ.get(name))
    for name, value in (_replaced_variables | dict(snapshot.variables)).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _restored(spec: Tensor, storages: dict[str | None, torch.Tensor], store: Store) -> torch.Tensor:
    assert isinstance(spec.data, Recorded)
    if spec.storage not in storages:
        stored = load(store, spec.data.key, spec.dtype)
        storages[spec.storage] = moved(stored, spec.device, copy=stored.nbytes < LARGE_TENSOR)
    storage = storages[spec.storage].untyped_storage()
    tensor = storages[spec.storage].new_empty(0).set_(storage, spec.offset, spec.shape, spec.stride)
    tensor = tensor.conj() if spec.conjugate else tensor
    return (
        torch.nn.Parameter(tensor, spec.requires_grad) if spec.parameter else tensor.requires_grad_(spec.requires_grad)
    )


def exported_again(call: LoadedCall, stage: str) -> Any:
    """Export the model as the program did, and return what then runs."""
    how = call.export
    assert how
    history = call.callee if isinstance(call.callee, AfterEarlierCalls) else None
    model = history.as_packaged() if history else how.model
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    program = torch.export.export(model, how.args, how.kwargs, **how.options)
    for module, before in attributes:  # exporting leaves copies of their containers, which is not the call's doing
        vars(module).update(before)
    with tempfile.TemporaryDirectory() as folder:
        path, options = f"{folder}/model.pt2", how.inductor_configs
        made = program.module() if stage == EXPORT else compat.inductor.packaged(program, path, options)
    return history.after_them(made) if history else made
