"""Every private torch API that reprokit uses, by subsystem."""

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from reprokit.worker.compat import (
    aot,
    autograd,
    config,
    dynamo,
    fakes,
    graphs,
    inductor,
    modes,
    modules,
    operators,
    tensors,
)
from reprokit.worker.compat.paths import TORCH_FOLDER

__all__ = [
    "TORCH_FOLDER",
    "TorchDispatchMode",
    "aot",
    "autograd",
    "config",
    "dynamo",
    "fakes",
    "graphs",
    "inductor",
    "modes",
    "modules",
    "operators",
    "tensors",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]
