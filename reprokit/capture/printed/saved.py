"""Load the values saved beside a graph into the store. Only tensors are unpickled, unless the user trusts the file."""

from __future__ import annotations

import io
import pickle
import warnings
import zipfile
from dataclasses import replace
from typing import Any

import torch

from reprokit import compat
from reprokit.model.errors import CannotTest
from reprokit.protocol.environment import available_memory
from reprokit.protocol.store import Store
from reprokit.read.listing import Listing, Missing, Saved, Spec
from reprokit.recorder.values.snapshot import dtype_name, record, unsupported_kind


class SavedValues:
    def __init__(self, listing: Listing, store: Store, trust: bool) -> None:
        self.listing, self.store, self.trust = listing, store, trust
        self._last: tuple[Saved | None, Any] = (None, None)

    def load(self) -> None:
        listing = self.listing
        for name, value in listing.inputs.items():
            saved = value.data if isinstance(value, Spec) and isinstance(value.data, Saved) else None
            if listing.state and name in listing.paths and isinstance(value, Spec | Missing):
                saved = Saved(listing.state, key=listing.paths[name])
            if saved and name in listing.graph.used:
                listing.inputs[name] = self._with_values(value, saved)

    def _with_values(self, spec: Spec | Missing, saved: Saved) -> Spec | Missing:
        found = self._content(saved)
        if saved.key is not None:
            entries = dict(enumerate(compat.tree_leaves(found))) if isinstance(saved.key, int) else found
            found = entries.get(saved.key) if isinstance(entries, dict) else None
        if isinstance(found, torch.Tensor) and not unsupported_kind(found):
            spec = spec if isinstance(spec, Spec) else Spec("", tuple(found.shape))
            spec = replace(spec, dtype=dtype_name(found.dtype))
            if not any(isinstance(size, str) for size in spec.shape):
                spec = replace(spec, stride=found.stride(), offset=found.storage_offset())
            found = found.untyped_storage()
        found = found.untyped() if isinstance(found, torch.TypedStorage) else found
        if not isinstance(spec, Spec) or not isinstance(found, torch.UntypedStorage):
            return replace(spec, data=None) if isinstance(spec, Spec) else spec
        flat = torch.empty(0, dtype=getattr(torch, spec.dtype)).set_(found)
        return replace(spec, data=record(flat, self.store))

    def _content(self, saved: Saved) -> Any:
        whole = replace(saved, key=None)
        if self._last[0] != whole:
            self._last = (whole, self._read(saved))
        return self._last[1]

    def _read(self, saved: Saved) -> Any:
        name = saved.member or saved.file.name
        try:
            source: Any = saved.file
            if saved.member:
                with zipfile.ZipFile(saved.file) as archive:
                    if archive.getinfo(saved.member).file_size > available_memory() // 2:
                        raise MemoryError("it does not fit in memory")
                    source = io.BytesIO(archive.read(saved.member))
            if saved.raw:
                data = source.getbuffer()
                return (torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0)).untyped_storage()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(source, map_location="cpu", weights_only=not self.trust)
        except Exception as error:
            if isinstance(saved.key, int):
                self.listing.notes.append("its sample inputs hold more than tensors, and were not unpickled")
                return None
            if isinstance(error, pickle.UnpicklingError) and not self.trust:
                raise CannotTest(
                    f"{self.listing.file}: {name} cannot be read without unpickling it, which can run any code. "
                    "Pass --trust if you know where it came from."
                ) from None
            reason = str(error).partition("\n")[0][:100] or type(error).__name__
            raise CannotTest(f"{self.listing.file}: {name} is damaged ({reason}). Get a whole copy of it.") from None
