"""Infer which values the ops of a graph accept, and propagate those constraints back to its inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from reprokit.model.graph import Graph, Node, Ref, leaves, names_in
from reprokit.model.tensors import Shape
from reprokit.read.text import word_set


@dataclass(frozen=True)
class Need:
    """A constraint: values in [low, high), and perhaps a pattern that random values would not have."""

    low: float = -math.inf
    high: float = math.inf
    pattern: str | None = None
    detail: tuple[Any, ...] = ()
    sought: int | None = None  # the graph makes a mask of the elements that equal this

    def __and__(self, other: Need) -> Need:
        first = self if self.pattern else other
        sought = other.sought if self.sought is None else self.sought
        return replace(first, low=max(self.low, other.low), high=min(self.high, other.high), sought=sought)


POSITIVE, _FRACTION, _MASK = Need(0.5), Need(0.1, 0.9), Need(0, 2, "mask", sought=1)
_DOMAINS = {
    **dict.fromkeys(word_set("sqrt rsqrt log log2 log10 log1p reciprocal lgamma digamma poisson"), POSITIVE),
    **dict.fromkeys(word_set("asin acos atanh erfinv logit bernoulli multinomial binary_cross_entropy"), _FRACTION),
    "acosh": Need(1.5),
    **dict.fromkeys(word_set("cholesky linalg_cholesky linalg_cholesky_ex"), Need(pattern="positive definite")),
    **dict.fromkeys(word_set("searchsorted"), Need(pattern="sorted")),
}
_DIVISIONS = word_set("div truediv true_divide floor_divide floordiv remainder fmod mod")
# These pass their first operand's values on. The second group moves them about, which spoils most patterns.
_RESHAPES = word_set(
    """view _unsafe_view reshape flatten unsqueeze squeeze clone contiguous alias detach lift_fresh lift_fresh_copy to
    _to_copy convert_element_type long int float type_as device_put cpu cuda"""
)
_SELECTIONS = word_set(
    """expand expand_as repeat permute transpose t slice select narrow getitem split split_with_sizes unbind chunk cat
    stack pad constant_pad_nd roll flip masked_fill index index_select gather embedding as_strided amax amin max min"""
)
_KEEP_THE_SIGN = word_set("sum mean mul add div truediv mm bmm matmul")
_ALONG_A_DIM = word_set("gather index_select scatter_add scatter_reduce index_add index_reduce index_fill")
_WRITE_ALONG_A_DIM = word_set("scatter index_copy")
_INDEXING = word_set("index _unsafe_index index_put _unsafe_index_put _index_put_impl getitem setitem")
_BAGS = word_set("embedding_bag _embedding_bag _embedding_bag_forward_only")
_BATCH_NORMS = word_set(
    """batch_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _native_batch_norm_legit_functional"""
)

Shapes = Mapping[str, Shape | None]


def needs_of(graph: Graph, shapes: Shapes, floating: set[str]) -> dict[str, Need]:
    """Return the constraint on each value, by name. Where a shape is unknown, only the index 0 is sure to be valid."""
    needs: dict[str, Need] = {}
    for node in reversed(graph.nodes):
        demands = [*_Demands(node, shapes).all(), *_subgraph_needs(node, shapes)]
        if node.name in needs:
            demands += _passed_back(node, needs[node.name], node.name in floating)
        for value, need in demands:
            for name in names_in(value):
                needs[name] = needs[name] & need if name in needs else need
    return needs


def _passed_back(node: Node, need: Need, floating: bool) -> list[tuple[Any, Need]]:
    op, args = node.op.removesuffix("_"), node.args
    plain = Need(need.low, need.high, sought=need.sought)
    if not args or op in _RESHAPES:
        return [(args[:1], need)]
    if op in _SELECTIONS:
        return [(args[0], need if need.pattern in ("mask", "distinct") else plain)]
    if op in ("where", "copy"):
        return [(args[1:], need if need.pattern == "distinct" else plain)]
    if floating:
        return [(args[:2], POSITIVE)] if op in _KEEP_THE_SIGN and need.low >= 0 else []
    number = next((arg for arg in args[1:2] if type(arg) is int), None)
    if op == "cumsum":
        return [(args[0], _MASK)]
    if op in ("add", "sub") and number is not None:
        shift = number if op == "sub" else -number
        return [(args[0], replace(need, low=max(need.low + shift, 0), high=need.high + shift))]
    if op in ("add", "mul") and 0 < need.high < math.inf:
        share = math.ceil(need.high / (max(number or 1, 1) if op == "mul" else 2))
        return [(args[:2], Need(0, share))]
    return []


def _subgraph_needs(node: Node, shapes: Shapes) -> Iterator[tuple[Any, Need]]:
    """Yield the constraints that subgraphs put on their inputs, which are the last of the op's arguments."""
    operands = [leaf for leaf in leaves(node.args) if not isinstance(leaf, Graph | str)] if node.subgraphs else []
    for body in node.subgraphs:
        if 0 < len(body.inputs) <= len(operands) and "flex" not in node.op:
            given = dict(zip(body.inputs, operands[-len(body.inputs) :], strict=True))
            inner = {name: shapes.get(value.name) for name, value in given.items() if isinstance(value, Ref)}
            yield from ((given[name], need) for name, need in needs_of(body, inner, set()).items() if name in given)


class _Demands:
    def __init__(self, node: Node, shapes: Shapes) -> None:
        self.node, self.shapes, self.op = node, shapes, node.op.removesuffix("_")
        self.is_functional = ".nn.functional." in node.target

    def arg(self, position: int, *names: str) -> Any:
        if position < len(self.node.args):
            return self.node.args[position]
        return next((self.node.kwargs[name] for name in names if name in self.node.kwargs), None)

    def shape(self, value: Any) -> Shape:
        return (self.shapes.get(value.name) if isinstance(value, Ref) else None) or ()

    def size(self, value: Any, dim: Any) -> int:
        shape = self.shape(value)
        return shape[dim] if type(dim) is int and -len(shape) <= dim < len(shape) else 1

    def all(self) -> Iterator[tuple[Any, Need]]:
        op, arg = self.op, self.arg
        if op in _DOMAINS:
            yield arg(0), _DOMAINS[op]
        elif op in _DIVISIONS:
            yield arg(1, "other"), POSITIVE
        elif op == "pow" and type(exponent := arg(1, "exponent")) in (float, Ref) and exponent not in (2.0, 3.0):
            yield arg(0), POSITIVE
        elif op in _BATCH_NORMS or op == "instance_norm":
            yield arg(2 if self.is_functional else 4, "running_var"), POSITIVE
        elif op == "bucketize":
            yield arg(1, "boundaries"), Need(pattern="sorted")
        elif op in ("bool", "logical_not") or "torch.bool" in repr(self.node.args[1:]) + repr(self.node.kwargs):
            yield (arg(0) if op in (*_RESHAPES, "bool", "logical_not") else ()), _MASK
        elif op in ("eq", "ne") and type(arg(1)) is int:
            yield arg(0), Need(0, pattern="few", sought=arg(1)) if arg(1) in (0, 1) else Need(sought=arg(1))
        else:
            yield from self._indices()

    def _indices(self) -> Iterator[tuple[Any, Need]]:
        op, arg, size = self.op, self.arg, self.size
        if op == "embedding" or op in _BAGS:
            table, indices = (arg(1, "weight"), arg(0)) if self.is_functional else (arg(0), arg(1, "indices"))
            yield indices, Need(0, size(table, 0))
            closed = arg(9 if self.is_functional else 7, "include_last_offset")
            if op in _BAGS:
                yield arg(2, "offsets"), Need(0, math.prod(self.shape(indices)), "offsets", (bool(closed),))
        elif op == "embedding_dense_backward" and type(arg(2)) is int:
            yield arg(1), Need(0, arg(2))
        elif op in _ALONG_A_DIM | _WRITE_ALONG_A_DIM:
            # Two writes to one place may land in either order.
            pattern = "distinct" if op in _WRITE_ALONG_A_DIM else None
            yield arg(2, "index"), Need(0, size(arg(0), arg(1, "dim")), pattern)
        elif op in ("take", "put", "take_along_dim"):
            dim = arg(2, "dim") if op == "take_along_dim" else None
            limit = math.prod(self.shape(arg(0))) if dim is None else size(arg(0), dim)
            yield arg(1, "index", "indices"), Need(0, limit, "distinct" if op == "put" else None)
        elif op in _INDEXING or op == "_unsafe_masked_index":
            yield from self._subscripts(arg(2 if op == "_unsafe_masked_index" else 1, "indices"))
        elif op.startswith(("nll_loss", "cross_entropy", "multi_margin_loss")):
            first = int(op.endswith("backward"))
            yield arg(first + 1, "target"), Need(0, size(arg(first), min(len(self.shape(arg(first))) - 1, 1)))
        elif op == "one_hot" and type(classes := arg(1, "num_classes")) is int and classes > 0:
            yield arg(0), Need(0, classes)
        elif op.startswith("_low_memory_max_pool_offsets") and isinstance(arg(1), list) and isinstance(arg(4), list):
            # With padding, only the offset that skips it is inside every window.
            centre = sum(pad * math.prod(arg(1)[dim + 1 :]) for dim, pad in enumerate(arg(4)))
            yield arg(0), Need(centre, centre + 1) if centre else Need(0, math.prod(arg(1)))
        elif op == "max_pool2d_with_indices_backward":
            yield arg(7), Need(0, 1, "window", (self.shape(arg(1))[-2:], arg(3) or arg(2)))
        elif op.startswith("flex_attention"):
            yield from self._block_mask()

    def _subscripts(self, index: Any) -> Iterator[tuple[Any, Need]]:
        items = list(index) if isinstance(index, tuple | list) else [index]
        in_python = self.op in ("getitem", "setitem")
        items = [item for item in items if item is not None or not in_python]  # there, None adds a dimension
        writes = self.op == "setitem" or ("put" in self.op and not self.arg(3, "accumulate"))
        after_dots = False
        for position, item in enumerate(items):
            after_dots |= getattr(item, "text", "") == "..."
            if isinstance(item, Ref):
                limit = self.size(self.arg(0), position - len(items) if after_dots else position)
                yield item, Need(0, limit, "distinct" if writes else None)

    def _block_mask(self) -> Iterator[tuple[Any, Need]]:
        """Yield needs that list every block as partly masked, so the mask function alone decides, as in eager."""
        mask = next((arg for arg in self.node.args if isinstance(arg, tuple) and len(arg) > 10), ())
        for position in range(2, 10, 2) if mask else ():
            count = 0 if position % 4 == 0 else self.size(mask[position + 1], -1)
            yield mask[position], Need(count, count + 1)
            yield mask[position + 1], Need(0, pattern="counting")
