"""The eager runs and conversions of data by which a case is cut or changed."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from reprokit.model.case import Case
from reprokit.model.graph import Code, Graph, Node
from reprokit.model.observation import ValueInfo
from reprokit.model.tensors import HALF_TYPES, Recorded, Tensor
from reprokit.protocol.jobs import CastData

if TYPE_CHECKING:
    from reprokit.pool.client import Client

_HALF_CODES = [Code(f"torch.{name}") for name in (*HALF_TYPES, "half")]


class ValueRecorder:
    def __init__(self, client: Client) -> None:
        self.client, self.store = client, client.store
        self._values: tuple[str, dict[str, ValueInfo]] = ("", {})

    def values(self, case: Case) -> dict[str, ValueInfo]:
        if self._values[0] != case.digest:
            self._values = (case.digest, self.client.describe_values(case))
        return self._values[1]

    def record(self, case: Case, wanted: dict[str, int]) -> list[dict[str, Any]] | None:
        return self.client.record_values(case, wanted)

    def in_float32(self, case: Case) -> Case:
        """Return the case with the same values in float32 in place of the half types, and without autocast."""
        halves = (tensor for _, tensor in case.all_tensors() if tensor.dtype in HALF_TYPES)
        recorded = list({(tensor.data, tensor.dtype) for tensor in halves if isinstance(tensor.data, Recorded)})
        cast: dict[Any, Recorded] = dict(
            zip(recorded, self.client.job(CastData(self.store, recorded)) if recorded else (), strict=True)
        )

        def widened(label: str, tensor: Tensor) -> Tensor:
            data = cast.get((tensor.data, tensor.dtype), tensor.data)
            return replace(tensor, dtype="float32", data=data) if tensor.dtype in HALF_TYPES else tensor

        program = case.program.map_nodes(_in_float32) if isinstance(case.program, Graph) else case.program
        return replace(case, program=program).map_tensors(widened).with_settings(autocast=())


def _in_float32(node: Node) -> Node:
    node = node.map_args(lambda leaf: Code("torch.float32") if isinstance(leaf, Code) and leaf in _HALF_CODES else leaf)
    return replace(node, target=".float") if node.target in (".half", ".bfloat16") else node
