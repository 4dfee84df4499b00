"""Every way in which a result on fake tensors differs from the real one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from reprokit import compat
from reprokit.runtime.observe import significant_strides, tensors_in, walk
from reprokit.runtime.snapshot import dtype_name, unsupported_kind

# Results that only the op's own backward reads: workspaces, and random seeds and offsets.
_WORKSPACES = {
    "aten._cudnn_rnn": (3, 4),
    "aten.mkldnn_rnn_layer": (3,),
    "aten.cudnn_batch_norm": (3,),
    "aten._batch_norm_with_update": (3,),
    "aten._batch_norm_no_update": (3,),
    "aten._scaled_dot_product_efficient_attention": (2, 3),
    "aten._efficient_attention_forward": (2, 3),
    "aten._scaled_dot_product_flash_attention": (2, 3, 4, 5, 6, 7),
    "aten._scaled_dot_product_cudnn_attention": (2, 3, 4, 5, 6, 7),
    "aten._flash_attention_forward": (2, 3),
    "aten._embedding_bag": (1, 2, 3),
    "aten._embedding_bag_forward_only": (1, 2, 3),
}


@dataclass(frozen=True)
class Side:
    args: Any
    outputs: Any


@dataclass(frozen=True)
class Mismatch:
    field: str
    path: str  # of the result, such as outputs[1]
    real: str
    fake: str
    expression: str  # over `args` and `outputs`; it differs between the two

    @property
    def kind(self) -> str:
        return "aliasing" if self.field == "aliasing" else "metadata"

    @property
    def message(self) -> str:
        what = "the result" if self.path == "outputs" else f"result {self.path.removeprefix('outputs')}"
        if self.field == "aliasing":
            return f"aliasing: {what} shares memory with {self.real} for real tensors, with {self.fake} for fake ones"
        return f"{self.field} of {what} is {self.real} for real tensors, {self.fake} for fake ones"


def layout_of(tensor: torch.Tensor) -> str:
    text = f"{dtype_name(tensor.dtype)}{list(tensor.shape)} stride {list(tensor.stride())}"
    extras = [f"offset {tensor.storage_offset()}"] * bool(tensor.storage_offset())
    return " ".join([text, *extras, *["conj"] * tensor.is_conj(), *["neg"] * tensor.is_neg(), str(tensor.device)])


def mismatches(real: Side, fake: Side, op: str = "", in_backward: bool = False) -> Iterator[Mismatch]:
    reals, fakes = (dict(walk("outputs", side.outputs)) for side in (real, fake))
    harmless = [f"outputs[{index}]" for index in _WORKSPACES.get(op, ())]
    comparable: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    for path, want in reals.items():
        got = fakes.get(path)
        if path in harmless or path not in fakes:
            continue
        if isinstance(want, tuple | list) and isinstance(got, tuple | list) and len(want) != len(got):
            yield Mismatch("structure", path, f"{len(want)} values", f"{len(got)} values", f"len({path})")
        elif torch.is_tensor(want) and torch.is_tensor(got):
            if not unsupported_kind(want):
                comparable[path] = (want, got)
        # A backward op may leave out a gradient that nobody asked for, on either side.
        elif torch.is_tensor(want) != torch.is_tensor(got) and not (in_backward or "backward" in op):
            kinds = ("a tensor" if torch.is_tensor(value) else type(value).__name__ for value in (want, got))
            yield Mismatch("structure", path, next(kinds), next(kinds), f"torch.is_tensor({path})")
    for path, (want, got) in comparable.items():
        yield from _of_one_tensor(path, want, got)
    yield from _aliasing(real, fake, comparable)


def _of_one_tensor(path: str, want: torch.Tensor, got: torch.Tensor) -> Iterator[Mismatch]:
    def differing(field: str, real: Any, fake: Any, attribute: str) -> Iterator[Mismatch]:
        if real != fake:
            yield Mismatch(field, path, str(real), str(fake), f"{path}.{attribute}")

    shape = tuple(map(compat.known_size, got.shape))
    depends_on_data = None in shape
    if len(shape) != want.dim():
        yield Mismatch("shape", path, str(tuple(want.shape)), str(tuple(got.shape)), f"{path}.dim()")
    elif depends_on_data:
        for dim in (dim for dim, size in enumerate(shape) if size is not None):
            yield from differing("shape", want.shape[dim], shape[dim], f"size({dim})")
    else:
        yield from differing("shape", tuple(want.shape), shape, "shape")
    yield from differing("dtype", want.dtype, got.dtype, "dtype")
    yield from differing("device", want.device, got.device, "device")
    yield from differing("layout", want.layout, got.layout, "layout")
    yield from differing("conj bit", want.is_conj(), got.is_conj(), "is_conj()")
    yield from differing("neg bit", want.is_neg(), got.is_neg(), "is_neg()")
    if tuple(want.shape) != shape or got.layout != torch.strided or not want.numel():
        return
    stride = tuple(map(compat.known_size, got.stride()))
    for dim in [dim for dim, step in significant_strides(want).items() if stride[dim] not in (step, None)][:1]:
        yield Mismatch("stride", path, str(want.stride()), str(stride), f"{path}.stride({dim})")
    if (offset := compat.known_size(got.storage_offset())) is not None:
        yield from differing("storage offset", want.storage_offset(), offset, "storage_offset()")


def _aliasing(real: Side, fake: Side, results: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> Iterator[Mismatch]:
    fake_args = tensors_in("args", fake.args)
    earlier = {path: (t, fake_args[path]) for path, t in tensors_in("args", real.args).items() if path in fake_args}
    owners: list[dict[int, str]] = [{}, {}]
    for path, pair in {**earlier, **results}.items():
        if pair[0].numel() and not unsupported_kind(pair[0]) and pair[1].layout == torch.strided:
            first = [known.setdefault(compat.storage_id(t), path) for known, t in zip(owners, pair, strict=True)]
            if first[0] != first[1] and path in results:
                other = first[0] if first[0] != path else first[1]
                names = ("nothing" if owner == path else owner for owner in first)
                expression = f"{path}.untyped_storage() is {other}.untyped_storage()"
                yield Mismatch("aliasing", path, next(names), next(names), expression)
