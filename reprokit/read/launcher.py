"""Parse what surrounds a graph: its inputs, config lines and launcher footer. None of it is run."""

from __future__ import annotations

import ast
import contextlib
import math
import re
import textwrap
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from reprokit.protocol.environment import belongs_to_case
from reprokit.read import syntax
from reprokit.read.arguments import UNKNOWN, Arguments, is_file
from reprokit.read.listing import BadLine, Kernels, Line, Listing, Spec, Stated
from reprokit.read.pickled_config import settings_in
from reprokit.read.scan import Section, without_comments
from reprokit.render.text import one_line

_CONFIG = re.compile(
    r"(torch\._?(?:dynamo|inductor|functorch|compiler)\.|torch\.fx\.experimental\._|torch(?:dynamo|inductor)\.|functorch\.)"
    r"config\.(?:load_config\((b.*)\)$|([\w.]+) ?= ?(.*))",
    re.S,
)
_OLD_PACKAGES = {
    "torchdynamo.": "torch._dynamo.",
    "torchinductor.": "torch._inductor.",
    "functorch.": "torch._functorch.",
}
_GLOBAL_SETTING = re.compile(r"(torch\.backends\.[\w.]+) ?= ?(.*)|(torch\.(?:set_|use_deterministic)\w+)\((.*)\)")
_SYMBOL = re.compile(r"([suz]u?f?\d+) = (-?\d{1,18}(\.\d+)?)$")
_RANGE = re.compile(
    r"\b([su]\d+): (?:VR\[|ValueRanges\(lower=|RangeConstraint\(min_val=)(\d{1,18}), (?:\w+=)?(\w{1,18})"
)
_ENVIRONMENT = re.compile(r"""os\.environ\[['"](\w+)['"]\] ?= ?['"](.*)['"]""")
_SIDE_TABLE = "torch._higher_order_ops.triton_kernel_wrap.kernel_side_table."
_OWN_CODE = re.compile(r"def (?!__init__|load_args)|class |@(?!triton)|torch\.(?!_higher_order_ops)[\w.\[\]]+ ?= ")


def apply_launcher(listing: Listing, section: Section, folder: Path | None) -> None:
    lines, stated = section.around, listing.stated
    stated.symbols.update(section.symbols)
    if section.has_inputs or any(text.lstrip().startswith("args = [rand_strided((") for _, text in lines):
        _take_arguments(listing, Arguments(lines, _checkpoint_folders(lines, folder)))
    _take_export_signature(listing, lines)
    if section.logged and not section.has_inputs:
        return
    listing.kernels, lines = _without_kernels(lines)
    listing.notes += take_settings(stated, lines)
    if folder and section.block and any("state_dict.pt" in text for _, text in section.block.attributes):
        listing.state = folder / "state_dict.pt" if is_file(folder / "state_dict.pt") else None


def take_settings(stated: Stated, lines: list[Line]) -> list[str]:
    """Read the settings in these lines into `stated`, and return notes on what was ignored."""
    notes, not_run = [], []
    lines = [(number, without_comments(text.lstrip())) for number, text in lines]
    for number, text in lines:
        try:
            if not _take_setting(stated, text) and _OWN_CODE.match(text):
                not_run.append(number)
        except (BadLine, RecursionError):
            notes.append(
                f"line {number} sets a value that cannot be read, and was left out: {one_line(text[:200], 100)}"
            )
        if (variable := _ENVIRONMENT.match(text)) and belongs_to_case(*variable.groups()):
            notes.append(f"the file sets {variable[1]}, which was not applied; set it yourself if it matters")
    if not_run:
        notes.append(f"the file has code of its own, from line {not_run[0]} on, which was not run")
    _take_footer(stated, "\n".join(text[:2000] for _, text in lines if not re.match(r"\s*(from|import) ", text)))
    if re.search(r"after_dynamo import", "\n".join(text[:100] for _, text in lines)):
        stated.backward = True
    return notes


def exported_program_of(section: Section, folder: Path | None) -> Path:
    """Return the .pt2 file that an AOTInductor launcher loads."""
    number, text = next(line for line in section.around if "torch.export.load(" in line[1])
    named = re.search(r"""torch\.export\.load\(r?['"]([^'"]+)['"]""", text)
    name = PureWindowsPath(named[1]).name if named else "exported_program.pt2"
    candidates = [place / name for place in _checkpoint_folders(section.around, folder)]
    candidates += [folder / named[1]] if folder and named else []
    for candidate in filter(is_file, candidates):
        return candidate
    raise BadLine(f"its graph is in {name}, which is not in a folder checkpoints beside it", number)


def _checkpoint_folders(lines: list[Line], folder: Path | None) -> list[Path]:
    if folder is None:
        return []
    named = (re.search(r"""save_dir ?= ?r?['"]([^'"]+)['"]""", text) for _, text in lines)
    return [folder / "checkpoints", folder, *(folder / found[1] for found in named if found)]


def _take_arguments(listing: Listing, arguments: Arguments) -> None:
    names = [name for name in listing.inputs if name not in listing.paths]
    if len(names) != len(arguments.values):
        cause = f"forward takes {len(names)} inputs and the file describes {len(arguments.values)}, so it is cut off"
        raise BadLine(cause, arguments.line)
    listing.inputs |= {name: value for name, value in zip(names, arguments.values, strict=True) if value is not UNKNOWN}
    if arguments.lost_storages:
        listing.notes.append(
            f"{arguments.lost_storages} saved storage(s) that the file names are not in checkpoints/storages beside it"
        )


def _take_export_signature(listing: Listing, lines: list[Line]) -> None:
    for _, text in lines:
        name, _, role = text.strip().partition(": ")
        if role.startswith("PARAMETER") and isinstance(spec := listing.inputs.get(name), Spec):
            listing.inputs[name] = replace(spec, parameter=True)
        if name == "Range constraints":
            for symbol, low, high in _RANGE.findall(role):
                listing.stated.bounds[symbol] = (int(low), int(high) if high.isdigit() else math.inf)


def _take_setting(stated: Stated, text: str) -> bool:
    if symbol := _SYMBOL.match(text):
        stated.symbols[symbol[1]] = float(symbol[2]) if symbol[3] else int(symbol[2])
    elif config := _CONFIG.match(text):
        module = f"{_OLD_PACKAGES.get(config[1], config[1])}config"
        if config[2]:
            pickled = syntax.expression(config[2])
            data = pickled.value if isinstance(pickled, ast.Constant) else None
            if not isinstance(data, bytes) or (settings := settings_in(data)) is None:
                raise BadLine("it is no pickled config")
            stated.config |= {f"{module}.{key}": value for key, value in settings.items()}
        else:
            stated.config[f"{module}.{config[3]}"] = syntax.literal(syntax.expression(config[4]))
    elif setting := _GLOBAL_SETTING.match(text):
        stated.config[setting[1] or setting[3]] = syntax.literal(syntax.expression(setting[2] or setting[4]))
    elif text.startswith("config_patches") or ("compile(" in text and re.search(r"options ?=", text)):
        nodes = [node for statement in syntax.parse(text.removeprefix("@")) for node in ast.walk(statement)]
        given = (node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "options")
        patches = syntax.literal(next(given, None) or syntax.expression(text.partition("=")[2]))
        stated.options |= patches if isinstance(patches, dict) else {}
    else:
        return False
    return True


def _take_footer(stated: Stated, footer: str) -> None:
    def given(keyword: str) -> str | None:
        found = re.findall(rf"""\b{keyword}['"]?([\w.-]+)""", footer)
        return found[-1] if found else None

    quoted = r"""(?=['"])"""
    named = (given(pattern + quoted) for pattern in (r"compiler_name ?= ?", r"backend ?= ?", r"optimize\("))
    backend = next(filter(None, named), "")
    stated.backend = backend.removesuffix("_accuracy") or stated.backend  # how the accuracy mode was once chosen
    stated.mode = given(r"mode ?= ?" + quoted) if "compile(" in footer else None
    stated.dynamic = {"True": True, "False": False}.get(given(r"dynamic ?= ?") or "")
    if given(r"tracing_mode ?= ?") == "symbolic":
        stated.dynamic = True
    for mode in ("no_grad", "inference_mode"):
        if re.search(rf"^with .*torch\.{mode}\(", footer, re.M):
            stated.grad_mode = mode
    stated.backward = bool(re.search(r"run_fwd_maybe_bwd\(|same_two_models\(|\.backward\(", footer))
    stated.backward &= given(r"only_fwd ?= ?") != "True"
    # PyTorch's accuracy mode compares models in eval mode.
    stated.training = not re.search(r"\.eval\(\)|\baccuracy ?= ?(True|['\"]\w)", footer)
    stated.training &= not backend.endswith("_accuracy")
    stated.outside_fake_mode = ".from_tensor(" in footer and not re.search(r"with \S*mode\b", footer, re.I)
    if given(r"autocast ?= ?") == "True":
        stated.autocast = (("cuda", "float16"),)
    for owner, inside in re.findall(r"(?m)^with (?:.*, )?([\w.]*)autocast\(([^()\n]*)\)", footer):
        device = "cpu" if "cpu" in owner + inside else "cuda"
        dtype = "bfloat16" if "bfloat16" in inside or (device == "cpu" and "float16" not in inside) else "float16"
        stated.autocast = () if re.search(r"enabled ?= ?False|^False", inside) else ((device, dtype),)


def _without_kernels(lines: list[Line]) -> tuple[Kernels, list[Line]]:
    """Split the Triton kernels from the other lines.

    They lie between the side table's reset and the last kernel's registration.
    """
    table = [index for index, (_, text) in enumerate(lines) if text.lstrip().startswith(_SIDE_TABLE)]
    kernels = Kernels()
    if len(table) < 2:
        return kernels, lines
    source = []
    for number, text in lines[table[0] : table[-1] + 1]:
        use = text.lstrip().removeprefix(_SIDE_TABLE)
        if registered := re.fullmatch(r"add_kernel\((\w+)\)", use):
            kernels.names.append(registered[1])
        elif use.startswith("constant_args"):
            with contextlib.suppress(BadLine, RecursionError):
                constants = syntax.literal(syntax.expression(use.partition("=")[2]))
                kernels.constants = constants if isinstance(constants, dict) else {}
        elif use != "reset_table()":
            kernels.line = kernels.line or number
            source.append(text)
    kernels.source = textwrap.dedent("\n".join(source))
    return kernels, lines[: table[0]] + lines[table[-1] + 1 :]
