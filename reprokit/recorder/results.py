"""Look at what a real call has returned."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import weakref
from typing import Any

import torch

from reprokit import compat
from reprokit.model.observation import Observation, RngState
from reprokit.protocol.store import Store
from reprokit.recorder.values.observe import observe, tensors_in
from reprokit.recorder.values.python_state import StateWatch
from reprokit.recorder.values.snapshot import (
    LARGE_TENSOR,
    checksum,
    checksum_of_bytes,
    freeze,
    place_in_storage,
    unsupported_kind,
)
from reprokit.recorder.values.subclasses import inner_tensors


def is_capturing() -> bool:
    """Tell whether the program is capturing a CUDA graph of its own, during which no tensor can be read."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def nbytes(values: Any) -> int:
    tensors = (inner for tensor in tensors_in("", values).values() for inner in inner_tensors(tensor).values())
    return sum(tensor.nbytes for tensor in tensors if not unsupported_kind(tensor))


def _other_threads() -> dict[int, int]:
    """Return the CPU time of each of Python's other threads."""
    times = {}
    for thread in threading.enumerate() if sys.platform == "linux" else ():
        if thread.native_id and thread is not threading.current_thread():
            with contextlib.suppress(OSError):  # it has ended, on which pthread_getcpuclockid would crash
                times[thread.native_id] = time.clock_gettime_ns(~thread.native_id << 3 | 6)
    return times


class ResultWatch:
    """Made before a call's inputs are copied, so that it can tell afterwards which of them have changed."""

    def __init__(self, args: list[Any], rng: RngState, state: StateWatch | None = None) -> None:
        self.args, self.rng, self._threads = args, rng, _other_threads()
        self._state = state
        tensors = {id(each): each for t in tensors_in("", args).values() for each in (t, *inner_tensors(t).values())}
        self._versions = {key: compat.tensors.version_of(tensor) for key, tensor in tensors.items()}
        self._checksums = {key: checksum(tensor) for key, tensor in tensors.items() if not unsupported_kind(tensor)}
        self._has_changed: dict[int, bool] = {}

    def has_changed(self, tensor: torch.Tensor) -> bool:
        """Ask only once the call has returned."""
        if (key := id(tensor)) not in self._has_changed:
            before = self._checksums.pop(key, None)
            self._has_changed[key] = compat.tensors.version_of(tensor) != self._versions.get(key) or (
                before is not None and not unsupported_kind(tensor) and not _are_equal(before, checksum(tensor))
            )
        return self._has_changed[key]

    def written(self) -> set[str]:
        return {path for path, tensor in tensors_in("args", self.args).items() if self.has_changed(tensor)}

    def _is_contended(self) -> bool:
        plain = (tensor for tensor in tensors_in("", self.args).values() if not unsupported_kind(tensor))
        return _other_threads() != self._threads or any(tensor.is_cpu and tensor.is_shared() for tensor in plain)

    def nbytes(self, outputs: Any) -> int:
        return nbytes([outputs, [tensor for tensor in tensors_in("", self.args).values() if self.has_changed(tensor)]])

    def observe(self, outputs: Any, store: Store) -> Observation:
        """Record the outputs and the changed inputs. Small inputs count too, since batch norms change theirs unseen."""
        frozen: dict[int, Any] = {}

        def keep_input(tensor: torch.Tensor) -> Any:
            is_small = tensor.nbytes < LARGE_TENSOR and not isinstance(tensor, torch.nn.Parameter)
            if id(tensor) not in frozen and (is_small or self.has_changed(tensor)):
                frozen[id(tensor)] = freeze(tensor, store)
            return frozen.get(id(tensor))

        seen = observe(self.args, outputs, self.rng, keep_input, lambda tensor: freeze(tensor, store))
        seen.written, seen.is_contended = frozenset(self.written()), self._is_contended()
        if self._state:
            self._state.observe(seen, outputs, lambda tensor: freeze(tensor, store))
        return seen


class MemoryWatch:
    """Notices tensors that change after a call. Through `.data` they can, and the backward pass then reads them.

    It refers to their storages, since `swap_tensors` refuses a tensor that has a weak reference.
    """

    def __init__(self, values: Any) -> None:
        tensors = (each for each in values if isinstance(each, torch.Tensor) and not unsupported_kind(each))
        self._memory = [
            (weakref.ref(t.untyped_storage()), place_in_storage(t), checksum(t), isinstance(t, torch.nn.Parameter))
            for t in tensors
        ]

    def has_changed(self) -> bool:
        """A storage that is gone was not saved, unless a parameter has been given another."""
        for reference, part, before, is_parameter in self._memory:
            try:
                storage = reference()
                if is_parameter if storage is None else not _are_equal(before, checksum_of_bytes(storage, part)):
                    return True
            except RuntimeError:  # a CUDA graph has taken its memory back
                return True
        return False


class ReuseWatch:
    """Notices a graph that returns the same memory again while the program holds on to the earlier result.

    CUDA graphs do that by design, and a loop's variable holds one result until the next is there. So under CUDA
    graphs only a growing number of holders counts.
    """

    def __init__(self, by_design: bool) -> None:
        self._by_design = by_design
        self._earlier: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}  # by address, with the backend's holders
        self._held: dict[int, int] = {}
        self._held_before: dict[int, int] = {}

    def before_call(self) -> None:
        self._held_before, self._held = self._held, {}
        for address, (reference, own) in self._earlier.items():
            if (holders := _holders(reference) - own) > 0:
                self._held[address] = holders

    def reuses(self, args: Any, outputs: Any) -> bool:
        given = {_address(arg) for arg in args}
        references = [weakref.ref(out) for out in outputs if _address(out) not in (None, *given)]
        # The container of the results holds each once, and is the backend's own only if it is held elsewhere too.
        passing = int(sys.getrefcount(outputs) <= 4)
        self._earlier = {_address(ref()) or 0: (ref, _holders(ref) - passing) for ref in references}
        held = {address: count for address, count in self._held.items() if address in self._earlier}
        if self._by_design:
            return any(count > self._held_before.get(address, count) for address, count in held.items())
        return bool(held)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)


def _address(value: Any) -> int | None:
    is_plain = isinstance(value, torch.Tensor) and not unsupported_kind(value) and value.numel()
    return value.untyped_storage().data_ptr() if is_plain else None


def _holders(reference: weakref.ref[torch.Tensor]) -> int:
    tensor = reference()
    return 0 if tensor is None else sys.getrefcount(tensor) + compat.tensors.storage_use_count(tensor)
