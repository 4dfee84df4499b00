"""Apply --device and --backward to a recorded case."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from reprokit.model.case import Case
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.pool.client import Client


def check_device(client: Client, device: str | None) -> None:
    if device is None or device == "cpu":
        return
    if not client.has_gpu:
        raise CannotTest(
            f"--device {device}: torch finds no CUDA device here. Use --device cpu, or a machine with a GPU."
        )
    if int(device.partition(":")[2] or 0) >= len(client.machine.gpus):
        raise CannotTest(f"--device {device}: torch finds only {len(client.machine.gpus)} GPU(s). Name one of those.")


def apply_overrides(case: Case, options: Options, mutated: Collection[str] = ()) -> Case:
    if options.device and case.devices != {options.device.removesuffix(":0")}:
        case = case.on_device(options.device.removesuffix(":0"))
    if options.backward is False:
        case = case.with_settings(backward=False, no_gradient=())
    elif options.backward and not case.settings.backward:
        case = case.with_settings(backward=True, grad_mode="enable_grad")
        if not any(tensor.requires_grad for _, tensor in case.all_tensors()):
            case = case.map_tensors(
                lambda name, t: replace(t, requires_grad=True, leaf=name not in mutated) if t.floating else t
            )
    return case
