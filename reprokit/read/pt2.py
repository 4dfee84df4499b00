"""Read a .pt2 archive from its JSON. torch.export.load would unpickle it, and evaluate its expressions."""

from __future__ import annotations

import contextlib
import json
import math
import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from reprokit.model.graph import Code, Graph, Location, Namer, Node, Ref
from reprokit.read import syntax
from reprokit.read.limits import MAX_FILE_BYTES, MAX_NESTING, MAX_NODES, MAX_RANK
from reprokit.read.listing import BadLine, Listing, Missing, Saved, Size, Spec, Symbolic

_PROGRAM = re.compile(r"(?:^|/)(?:models/[^/]+|serialized_exported_program)\.json$")
# By their numbers in torch's schema.
_DTYPES = dict(
    enumerate("uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool".split(), 1)  # noqa: SIM905
)
_DTYPES |= {13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz"}
_DTYPES |= {32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64"}
_MEMORY_FORMATS = {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"}
_STRIDED, _KEYWORD = 7, 2
_DAMAGE = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError, EOFError)


_NEWEST_SCHEMA = 8  # its major version
_SAVE = "Pass the file that torch.export.save wrote"
# What else is taken for an exported program: by its first bytes, and by a member of the archive.
_OTHER_FILES = {
    rb"\Z": "it is empty. Save or download it again",
    rb"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "it is a web page. Download the raw file",
    rb"\x80[\x02-\x05]": f"it is a pickle. {_SAVE}",
    rb"\x1f\x8b": "it is compressed with gzip. Unpack it",
}
_OTHER_ARCHIVES = {
    r"(^|/)data/aotinductor/": f"it is a package that AOTInductor compiled, which holds no graph. {_SAVE}",
    r"(^|/)constants\.pkl$": f"it is a TorchScript model, from torch.jit.save. {_SAVE}",
    r"(^|/)data\.pkl$": f"it is a pickle from torch.save. {_SAVE}",
    r"\.pt2$": "it is a zip file with a .pt2 file inside. Unpack it",
}


def in_place_of_archive(head: bytes) -> str | None:
    """Say what a .pt2 file is that does not start as an archive does, if that is known."""
    return next((cause for start, cause in _OTHER_FILES.items() if re.match(start, head)), None)


def programs_in(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            if min(member.header_offset for member in archive.infolist()):
                raise zipfile.BadZipFile  # this list is that of an archive inside it
    except (zipfile.BadZipFile, *_DAMAGE):
        raise BadLine("it is a cut-off archive: the list of its contents is missing. Copy it again") from None
    if programs := list(filter(_PROGRAM.search, members)):
        return programs
    causes = (cause for sign, cause in _OTHER_ARCHIVES.items() if any(re.search(sign, name) for name in members))
    raise BadLine(next(causes, f"the archive holds no exported program. {_SAVE}"))


def read_program(path: Path, member: str, file: str) -> Listing:
    archive = None
    try:
        with zipfile.ZipFile(path) as opened:
            archive = _Archive(opened, path, member)
            return archive.listing(file)
    except (zipfile.BadZipFile, zlib.error, EOFError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise BadLine(f"its bytes are damaged ({error!s:.80}). Copy it again") from None
    except _DAMAGE as error:
        if archive and archive.schema > _NEWEST_SCHEMA:
            raise BadLine(f"a newer torch wrote it, in schema {archive.schema}. Upgrade reprokit") from None
        raise BadLine(
            f"it has a part that reprokit cannot read ({error!r:.80}). Pass the script that exports it"
        ) from None


class _Archive:
    def __init__(self, archive: zipfile.ZipFile, path: Path, member: str) -> None:
        self.archive, self.path, self.members = archive, path, set(archive.namelist())
        self.root, _, name = member.rpartition("models/")
        self.name = name.removesuffix(".json")
        self.program = self._json(member)
        self.payloads = {
            kind: self._json(config)["config"]
            for kind in ("weights", "constants")
            if (config := f"{self.root}data/{kind}/{self.name}_{kind}_config.json") in self.members
        }
        self.symbols: dict[str, Any] = {}

    @property
    def schema(self) -> int:
        with contextlib.suppress(*_DAMAGE):
            return int(self.program["schema_version"]["major"])
        return 0

    def _json(self, member: str) -> Any:
        if self.archive.getinfo(member).file_size > MAX_FILE_BYTES:
            raise BadLine(f"its graph is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        return json.loads(self.archive.read(member))

    def listing(self, file: str) -> Listing:
        module = self.program["graph_module"]
        stored, inputs, position = module["graph"], {}, 0
        reader = _GraphReader(stored, 0)
        graph = reader.graph()
        for name, argument, role in zip(
            graph.inputs, stored["inputs"], module["signature"]["input_specs"], strict=True
        ):
            kind, detail = _variant(role)
            inputs[name] = self._input(stored, argument, kind, detail, position)
            position += kind in ("user_input", "constant_input")
        outputs = tuple(output for output in graph.outputs if output is not None)
        listing = Listing(file, 0, replace(graph, outputs=outputs), inputs)
        listing.stated.symbols = self.symbols
        for symbol, bounds in self.program.get("range_constraints", {}).items():
            listing.stated.bounds[symbol] = (int(bounds["min_val"] or 0), float(bounds["max_val"] or math.inf))
        return listing

    def _input(self, stored: Any, argument: Any, role: str, detail: Any, position: int) -> Any:
        kind, content = _variant(argument)
        if kind in ("as_sym_int", "as_sym_float") and (name := _variant(content))[0] == "as_name":
            size = self._size(stored[f"{kind[3:]}_values"][name[1]])
            return Symbolic(size) if isinstance(size, str) else size
        if kind != "as_tensor":
            return Missing("shape", 0) if kind == "as_custom_obj" else _GraphReader(stored, 0).value(argument)
        meta = stored["tensor_values"][content["name"]]
        if meta["layout"] != _STRIDED or len(meta["sizes"]) > MAX_RANK:
            raise BadLine(f"its input {content['name']} is a sparse tensor, which is not supported")
        owner = next((value for key, value in detail.items() if key.endswith("_name")), None)
        return Spec(
            _DTYPES[meta["dtype"]],
            tuple(map(self._size, meta["sizes"])),
            tuple(map(self._size, meta["strides"])),
            _device(meta["device"]).name,
            self._size(meta["storage_offset"]),
            requires_grad=bool(meta["requires_grad"]),
            parameter=role == "parameter",
            data=self._saved(owner, role, detail) if owner else self._sample(position),
        )

    def _size(self, stored: Any) -> Size:
        kind, content = _variant(stored)
        if kind != "as_expr":
            return int(content)
        text = re.sub(r"Symbol\('(\w+)'[^)]*\)", r"\1", content["expr_str"])
        if text.isidentifier() and content.get("hint"):
            self.symbols[text] = _variant(content["hint"])[1] + 0
        return text

    def _saved(self, owner: str, role: str, detail: Any) -> Saved | None:
        for kind, payloads in self.payloads.items():
            if owner in payloads:
                member = f"{self.root}data/{kind}/{payloads[owner]['path_name']}"
                return Saved(self.path, member, raw=not payloads[owner]["use_pickle"])
        in_state = role == "parameter" or detail.get("persistent")
        kind, old = ("weights", "state_dict") if in_state else ("constants", "constants")
        return self._first(owner, f"{self.root}data/{kind}/{self.name}.pt", f"serialized_{old}.pt")

    def _sample(self, position: int) -> Saved | None:
        return self._first(position, f"{self.root}data/sample_inputs/{self.name}.pt", "serialized_example_inputs.pt")

    def _first(self, key: str | int, *members: str) -> Saved | None:
        present = (name for name in members if name in self.members and self.archive.getinfo(name).file_size)
        return next((Saved(self.path, name, key) for name in present), None)


class _GraphReader:
    def __init__(self, stored: Any, nesting: int) -> None:
        if nesting > MAX_NESTING or len(stored["nodes"]) > MAX_NODES:
            raise BadLine(f"its graph is past the limits of {MAX_NODES:,} nodes and {MAX_NESTING} levels of nesting")
        self.stored, self.nesting = stored, nesting
        self.refs: dict[str, Ref] = {}
        self.nodes: list[Node] = []
        self.namer = Namer()

    def graph(self) -> Graph:
        inputs = tuple(self._define(_name_of(argument)).name for argument in self.stored["inputs"])
        for node in self.stored["nodes"]:
            self._node(node)
        outputs = tuple(map(self.value, self.stored["outputs"]))
        single = self.nesting and self.stored.get("is_single_tensor_return")
        return Graph(inputs, tuple(self.nodes), outputs[0] if single else outputs)

    def _define(self, name: str | None) -> Ref:
        ref = Ref(self.namer.fresh(name if name and name.isascii() and name.isidentifier() else "value"))
        self.refs[name or ""] = ref
        return ref

    def _node(self, stored: Any) -> None:
        target = _path(stored["target"]).removeprefix("_")
        args, kwargs = [], {}
        for index, entry in enumerate(stored["inputs"]):
            # Older archives name every argument and do not say how it was passed.
            by_name = entry["name"] and index and not target.startswith("operator.")
            if entry["kind"] == _KEYWORD if entry.get("kind") else by_name:
                kwargs[str(entry["name"])] = self.value(entry["arg"])
            else:
                args.append(self.value(entry["arg"]))
        outputs, origin = stored["outputs"], _origin(stored["metadata"].get("stack_trace") or "")
        is_packed = "higher_order" in target and not stored.get("is_hop_single_tensor_return")
        single = outputs[0] if len(outputs) == 1 and not is_packed else None
        result = self._define(_name_of(single) if single and _name_of(single) else target.split(".")[-2:][0])
        self.nodes.append(Node(result.name, target, tuple(args), kwargs, origin))
        self._take_apart(result, _parts(single) if single else outputs, origin)

    def _take_apart(self, whole: Ref, parts: list[Any], origin: Location | None) -> None:
        for index, part in enumerate(parts):
            if (name := _name_of(part)) or _parts(part):
                ref = self._define(name)
                self.nodes.append(Node(ref.name, "operator.getitem", (whole, index), {}, origin))
                self._take_apart(ref, _parts(part), origin)

    def value(self, argument: Any) -> Any:
        kind, content = _variant(argument)
        if name := _name_of(argument):
            return self.refs[name]
        if parts := _parts(argument):
            return list(map(self.value, parts))
        if kind in ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor"):
            return self.value(content)
        if kind == "as_string_to_argument":
            return {str(key): self.value(item) for key, item in content.items()}
        if isinstance(content, list):
            item = kind.removesuffix("s").replace("_list", "s")
            return [self.value({item: entry}) for entry in content]
        readers: dict[str, Any] = {
            "as_none": lambda _: None,
            "as_int": int,
            "as_float": float,
            "as_bool": bool,
            "as_string": str,
            "as_device": _device,
            "as_complex": lambda number: complex(float(number["real"]), float(number["imag"])),
            "as_scalar_type": lambda number: Code(f"torch.{_DTYPES[number]}"),
            "as_memory_format": lambda number: Code(f"torch.{_MEMORY_FORMATS[number]}"),
            "as_layout": lambda number: {_STRIDED: Code("torch.strided")}[number],
            "as_operator": lambda path: Code("torch.ops." + _path(path).removeprefix("torch.ops.")),
            "as_graph": lambda inner: _GraphReader(inner["graph"], self.nesting + 1).graph(),
        }
        return readers[kind](content)


def _variant(union: Any) -> tuple[str, Any]:
    """Return the name and value of the field of a union that is set. Archives have spelled that in three ways."""
    if "$type" in union:
        return union["$type"], union["$value"]
    return next((key, value) for key, value in union.items() if value is not None)


def _name_of(argument: Any) -> str | None:
    kind, content = _variant(argument)
    if kind in ("as_tensor", "as_custom_obj"):
        return str(content["name"] if isinstance(content, dict) else content)
    if kind in ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor"):
        return _name_of(content)
    return str(content) if kind == "as_name" else None


def _parts(argument: Any) -> list[Any]:
    kind, content = _variant(argument)
    item = {"as_tensors": "as_tensor", "as_nested_tensors": "as_tensors"}.get(kind)
    if kind in ("as_sym_ints", "as_sym_floats", "as_sym_bools", "as_optional_tensors"):
        return list(content)
    return [{item: entry} for entry in content] if item else []


def _path(text: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)+", text, re.ASCII) or (text.startswith("torch.ops.") and text.count(".") < 3):
        raise BadLine(f"{text[:60]!r} is not an operator")
    return text


def _device(stored: Any) -> Any:
    return syntax.device_of(stored["type"], stored.get("index"))


def _origin(stack: str) -> Location | None:
    own = [frame for frame in Location.all_in(stack[-5000:]) if "/torch/" not in frame.file]
    return own[-1] if own else None
