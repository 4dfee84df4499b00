"""Every private torch API that reprokit uses, by subsystem."""

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from reprokit.compat import (
    aot,
    autograd,
    caches,
    compilation,
    config,
    costs,
    distributed,
    dynamo,
    entries,
    fakes,
    graphs,
    inductor,
    marks,
    modes,
    modules,
    operators,
    patching,
    pickling,
    static,
    tensors,
    watching,
)
from reprokit.compat.paths import TORCH_FOLDER

__all__ = [
    "TORCH_FOLDER",
    "TorchDispatchMode",
    "aot",
    "autograd",
    "caches",
    "compilation",
    "config",
    "costs",
    "distributed",
    "dynamo",
    "entries",
    "fakes",
    "graphs",
    "inductor",
    "marks",
    "modes",
    "modules",
    "operators",
    "patching",
    "pickling",
    "static",
    "tensors",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "watching",
]
