"""Process groups and device meshes, as the statements that make them again on any rank."""

from __future__ import annotations

import re
from typing import Any

import torch

from reprokit import compat
from reprokit.model.case import Statement
from reprokit.model.collectives import WORLD_GROUP, partition
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Code, Namer
from reprokit.render.expressions import Expressions

_MESHES = "torch.distributed.device_mesh"
_spell = Expressions()


class Groups:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by the expression
        self._namer = Namer()

    @property
    def statements(self) -> list[Statement]:
        return [Statement(f"{name} = {text}", "definition") for text, name in self._names.items()]

    def group(self, group: Any) -> str | Code:
        """Return what a collective takes in the place of this group's name."""
        ranks, size = compat.distributed.ranks_of(group), torch.distributed.get_world_size()
        if ranks == list(range(size)):
            return WORLD_GROUP
        groups = partition(ranks, size)
        name = f"group_of_{len(ranks)}_like_{'_'.join(map(str, groups[0][:2]))}"
        return self._named(name, f"torch.distributed.new_subgroups_by_enumeration({groups})[0].group_name")

    def mesh(self, mesh: Any) -> Code:
        ranks, size, names = mesh.mesh.flatten().tolist(), torch.distributed.get_world_size(), mesh.mesh_dim_names
        name = re.sub(r"\W", "_", "_".join(["mesh", *(names or ())]), flags=re.A)
        named = {"mesh_dim_names": names} if names else {}
        if ranks == list(range(size)):
            return self._named(name, _spell.call(f"{_MESHES}.init_device_mesh", (mesh.device_type, mesh.shape), named))
        groups = partition(ranks, size)
        if not names or any(len(group) != len(ranks) for group in groups):
            raise Unsupported("a device mesh that is no slice of the whole job's is not supported")
        layout = Code(f"torch.tensor({groups}).view{(-1, *mesh.shape)}")
        whole = _spell.call(f"{_MESHES}.DeviceMesh", (mesh.device_type, layout), {"mesh_dim_names": ("_rest", *names)})
        return self._named(name, f"{whole}[{_spell.arguments(names)}]")

    def _named(self, name: str, text: str) -> Code:
        if text not in self._names:
            self._names[text] = self._namer.fresh(name)
        return Code(self._names[text])
