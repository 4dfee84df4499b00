"""Where torch is installed."""

from __future__ import annotations

import os

import torch

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
