"""The insides of `nn.Module`."""

from __future__ import annotations

import types
from collections.abc import Collection, Iterator
from typing import Any

import torch

from reprokit.compat.static import is_a, namespace

_BOOKKEEPING = frozenset({*vars(torch.nn.Module()), "_compiled_call_impl", "_is_torch_compile"})


def skip_rank_check(layer: torch.nn.Module) -> None:
    """Norm layers branch on their input's rank, which symbolic tracing does not know."""
    layer._check_input_dim = lambda input: None


def module_state(module: torch.nn.Module) -> dict[str, Any]:
    """What was set on a module: its attributes, parameters, buffers and children."""
    held = namespace(module)
    own = {key: value for key, value in held.items() if key not in _BOOKKEEPING}
    return {"training": held.get("training", True), **own, **registered(module), **own}


def registered(module: torch.nn.Module) -> dict[str, Any]:
    return {name: item for table in ("_parameters", "_buffers", "_modules") for name, item in _table(module, table)}


def _table(module: torch.nn.Module, name: str) -> list[tuple[Any, Any]]:
    return list(namespace(module).get(name, {}).items())


def _layers(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    seen, waiting = set(), [("", module)]
    while waiting:
        prefix, layer = waiting.pop()
        if layer is not None and id(layer) not in seen:
            seen.add(id(layer))
            yield prefix, layer
            waiting += [(f"{prefix}{name}.", child) for name, child in reversed(_table(layer, "_modules"))]


def named_tensors(module: torch.nn.Module, are_buffers: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield what `named_parameters` or `named_buffers` does, which a subclass may override."""
    seen = set()
    for prefix, layer in _layers(module):
        for name, tensor in _table(layer, "_buffers" if are_buffers else "_parameters"):
            if tensor is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                yield prefix + name, tensor


class Remembered:
    """The attributes, children, tensors and hooks that the layers of a model have now."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._states = [(layer, _with_own_tables(state_to_copy(layer))) for _, layer in _layers(model)]

    def model(self) -> torch.nn.Module:
        """Return the model if it still has them, and else new layers that do. They share its tensors."""
        is_same = all(_identities(state_to_copy(layer)) == _identities(state) for layer, state in self._states)
        # The end of a copy would run the user's code.
        if is_same or any(hasattr(type(layer), "__del__") for layer, _ in self._states):
            return self._model
        copies = {id(layer): object.__new__(type(layer)) for layer, _ in self._states}

        def of_the_copy(item: Any) -> Any:
            if type(item) is types.MethodType:
                return types.MethodType(item.__func__, of_the_copy(item.__self__))
            return copies.get(id(item), item)

        for layer, state in self._states:
            for held in (state, *(item for name, item in state.items() if _is_table(name, item))):
                held.update({name: of_the_copy(item) for name, item in held.items()})
            namespace(copies[id(layer)]).update(state)
        self._model, self._states = copies[id(self._model)], []
        return self._model


def _with_own_tables(state: dict[str, Any]) -> dict[str, Any]:
    return {name: item.copy() if _is_table(name, item) else item for name, item in state.items()}


def _identities(state: dict[str, Any]) -> dict[str, Any]:
    return {name: _identities(item) if _is_table(name, item) else id(item) for name, item in state.items()}


def _is_table(name: Any, item: Any) -> bool:
    return name in _BOOKKEEPING and is_a(item, dict)


def state_to_copy(module: torch.nn.Module) -> dict[str, Any]:
    """Return what `Module.__getstate__` does."""
    return {name: item for name, item in namespace(module).items() if name != "_compiled_call_impl"}


def own_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Return what `module_state` does, but for the private caches of torch's own layers."""
    is_torchs = type(module).__module__.startswith("torch.") or is_a(module, torch.nn.RNNBase)
    return {name: value for name, value in module_state(module).items() if not (is_torchs and name.startswith("_"))}


_HOOKS = {
    "_forward_pre_hooks": "register_forward_pre_hook",
    "_forward_hooks": "register_forward_hook",
    "_backward_pre_hooks": "register_full_backward_pre_hook",
    "_backward_hooks": "register_full_backward_hook",
}


def hooks_of(module: torch.nn.Module) -> Iterator[tuple[int, str, Any, str]]:
    """Yield each hook's number, the method that registers it, the hook, and that method's further arguments."""
    for table, method in _HOOKS.items():
        for number, hook in getattr(module, table).items():
            flags = {"with_kwargs": f"{table}_with_kwargs", "always_call": f"{table}_always_called"}
            rest = "".join(f", {flag}=True" for flag, held in flags.items() if number in vars(module).get(held, ()))
            is_old = table == "_backward_hooks" and not module._is_full_backward_hook
            yield number, "register_backward_hook" if is_old else method, hook, rest


def paths_of_hooks(path: str, module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for table in _HOOKS:
        yield from ((f"list({path}.{table}.values())[{at}]", f) for at, (_, f) in enumerate(_table(module, table)))


def counts_of_backward_hooks(path: str, module: torch.nn.Module) -> Iterator[tuple[str, int]]:
    tables = (table for table in _HOOKS if "backward" in table and _table(module, table))
    return ((f"len({path}.{table})", len(_table(module, table))) for table in tables)


def has_hooks(module: torch.nn.Module) -> bool:
    return any(hooks_of(module))


def buffers_of(module: torch.nn.Module) -> Collection[str]:
    return module._buffers.keys()


def compiled_in_place(model: Any) -> bool:
    return getattr(model, "_compiled_call_impl", None) is not None


def torch_layer_compiled_in_place(model: Any) -> str | None:
    """Name the layer if `.compile()` was called on one of torch's own. Dynamo skips their code in some releases."""
    if not (is_a(model, torch.nn.Module) and namespace(model).get("_compiled_call_impl")):
        return None
    owner = next(base for base in type(model).__mro__ if "forward" in vars(base))
    return owner.__name__ if owner.__module__.startswith("torch.nn.modules.") else None
