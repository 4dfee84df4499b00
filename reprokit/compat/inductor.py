"""Inductor's builds and passes."""

from __future__ import annotations

import contextlib
import inspect
import json
import operator
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from reprokit.compat.compilation import patterns_applied_through
from reprokit.compat.operators import is_norm_in_eval, written_positions
from reprokit.compat.patching import find, replace_for_good, replacement
from reprokit.compat.paths import TORCH_FOLDER
from reprokit.protocol.store import key_of, write_atomically

# Exceptions, by name, that speak of the machine and not of the program.
SETUP_ERRORS = ("InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton", "InvalidBackend", "OutOfMemoryError")


def forget_decompositions() -> None:
    """Drop the table that Inductor keeps from its first compilation on, which would miss any registered later."""
    if table := find("torch._inductor.decomposition.fast_random_decomps"):
        table.cache_clear()


def registered_lowering(entry: Any) -> tuple[Any, dict[str, Any]] | None:
    """If `register_lowering` has made this entry, return the function and the options that it was given."""
    lowering = torch._inductor.lowering
    if not any(
        getattr(entry, "__code__", None) is code for code in lowering._register_lowering.__code__.co_consts if code
    ):
        return None
    given = inspect.getclosurevars(entry).nonlocals
    defaults = inspect.signature(lowering.register_lowering).parameters
    names = ("broadcast", "type_promotion_kind", "convert_input_to_bool")
    return given["decomp_fn"], {name: given[name] for name in names if given[name] is not defaults[name].default}


def is_fallback(function: Any) -> bool:
    return hasattr(function, "_is_fallback_handler")


def hash_installed_sources() -> None:
    """Compute the keys of torch and Triton, which Inductor keeps for the life of a process. CUDA is not started."""
    for path in ("torch._inductor.codecache.torch_key", "torch._inductor.runtime.triton_compat.triton_key"):
        with contextlib.suppress(Exception):  # then the first compilation says why
            find(path)()


def build_kernels_atomically() -> None:
    """Rename each library into the cache, so that a killed worker leaves no half-built one for later runs."""

    def build_then_rename(build: Callable[..., Any], command: str, *args: Any, **kwargs: Any) -> Any:
        words = shlex.split(command)
        if "-o" not in words or not words[words.index("-o") + 1].endswith((".so", ".gch", ".pch")):
            return build(command, *args, **kwargs)
        position = words.index("-o") + 1
        target = words[position]
        words[position] = f"{target}.{os.getpid()}.partial"
        build(shlex.join(words), *args, **kwargs)
        os.replace(words[position], target)

    replace_for_good("torch._inductor.cpp_builder.run_compile_cmd", lambda build: partial(build_then_rename, build))


def share_instruction_set_checks(folder: str) -> None:
    """Let one worker's answers serve all, since Inductor starts a Python for each instruction set that it probes."""
    owner = find("torch._inductor.cpu_vec_isa.VecISA")
    check, load_with_torch = getattr(owner, "check_build", None), getattr(owner, "_avx_py_load", None)
    if not (check and load_with_torch):
        return
    # Before 2.13 each probe imports torch. Loading its libraries is enough, and a failure gets the full probe.
    libraries = [os.path.join(TORCH_FOLDER, "lib", name) for name in ("libc10.so", "libtorch_cpu.so")]
    load_quickly = f"import ctypes\nfor path in {[*libraries, '__lib_path__']}: ctypes.CDLL(path)"
    loaders = [load_quickly, load_with_torch] if "import torch" in load_with_torch else [load_with_torch]

    def probe(isa: Any, code: str, loader: str) -> bool:
        owner._avx_py_load = loader
        return bool(check(isa, code))

    def check_once(self: Any, code: str) -> bool:
        answer = Path(folder, "isa-" + key_of(f"{self.build_arch_flags()} {code}".encode()))
        if not answer.exists():
            write_atomically(answer, b"1" if any(probe(self, code, loader) for loader in loaders) else b"")
        return bool(answer.read_bytes())

    owner.check_build = check_once


def before_each_kernel_build(callback: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
    """Call back when Inductor has written a graph's code and is about to build it."""

    def announcing(build: Callable[..., Any]) -> Callable[..., Any]:
        def announce_then_build(*args: Any, **kwargs: Any) -> Any:
            callback()
            return build(*args, **kwargs)

        return announce_then_build

    return replacement("torch._inductor.graph.GraphLowering._compile_to_module_lines", announcing)


@contextlib.contextmanager
def compiler_steps(skips_step: Callable[[str, str], bool], skips_pattern: Callable[[str], bool]) -> Iterator[None]:
    """Answer in CompilerBisector's place, which would keep its state in files, and for each pattern that matches."""

    def disable_subsystem(backend: str, subsystem: str, debug_info: Callable[[], str] | None = None) -> bool:
        return skips_step(subsystem, debug_info() if debug_info else subsystem)

    def unless_skipped(apply: Callable[..., None]) -> Callable[..., None]:
        def apply_pattern(entry: Any, *args: Any) -> None:
            function = getattr(entry, "handler", None) or entry.extra_check
            if not skips_pattern(getattr(entry, "pattern_name", None) or getattr(function, "__name__", "pattern")):
                apply(entry, *args)

        return apply_pattern

    with contextlib.ExitStack() as stack:
        path = "torch._inductor.compiler_bisector.CompilerBisector.disable_subsystem"
        stack.enter_context(replacement(path, lambda original: disable_subsystem, needed_to="leave passes out"))
        stack.enter_context(patterns_applied_through(unless_skipped))
        yield


def packaged(program: Any, path: str, configs: dict[str, Any] | None) -> Any:
    """Compile an exported program with AOTInductor, and load the result."""
    inductor = torch._inductor
    return inductor.aoti_load_package(
        inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=configs)
    )


def build_packages_apart() -> None:
    """AOTInductor builds in a folder of the cache that is named after the graph, where two builds spoil each other."""

    def building(build: Callable[..., Any]) -> Callable[..., Any]:
        def build_apart(*args: Any, **kwargs: Any) -> Any:
            with (
                tempfile.TemporaryDirectory() as folder,
                torch._inductor.config.patch("aot_inductor.output_path", folder),
            ):
                return build(*args, **kwargs)

        return build_apart

    replace_for_good("torch._inductor.aoti_compile_and_package", building)


def load_packages_in_tmpdir() -> None:
    """Older releases unpack a package in /tmp itself, whatever TMPDIR says, and a worker may not write there."""

    def loading(load: Callable[..., Any]) -> Callable[..., Any]:
        def load_anyway(path: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return load(path, *args, **kwargs)
            except RuntimeError as error:
                if "Failed to create temporary directory" not in str(error):
                    raise
            return load_unpacked(path)

        return load_anyway

    replace_for_good("torch._inductor.aoti_load_package", loading)


def load_unpacked(path: Any) -> Any:
    folder = Path(tempfile.mkdtemp())
    shutil.unpack_archive(path, folder, "zip")
    (library,) = folder.rglob("*.so")
    metadata = json.loads(next(library.parent.glob("*_metadata.json")).read_bytes())
    return find("torch._export.aot_load")(str(library), metadata["AOTI_DEVICE_KEY"])


def changes_buffers(program: Any) -> bool:
    """Tell whether an exported program writes to a buffer. Its signature says so only once it is functional."""
    signature = program.graph_signature
    buffers = (node for node in program.graph.find_nodes(op="placeholder") if node.name in signature.inputs_to_buffers)
    return bool(signature.buffers_to_mutate) or any(map(_is_written, buffers))


def _is_written(node: Any) -> bool:
    for user in node.users:
        if isinstance(user.target, torch._ops.OpOverload):
            positions = () if is_norm_in_eval(user.target, user.args, user.kwargs) else written_positions(user.target)
            written = (user.args[at] for at in positions if at < len(user.args))
            if node in tree_leaves([*written, user.kwargs.get("out")]) or (user.target.is_view and _is_written(user)):
                return True
        elif (user.target is operator.getitem and _is_written(user)) or any(
            map(_is_written, _inside_subgraphs(node, user))
        ):
            return True
    return False


def _inside_subgraphs(node: Any, user: Any) -> Iterator[Any]:
    """Yield the placeholders that stand for a node in the graphs of a higher-order op, whose operands come last."""
    operands = tree_leaves(user.args)
    for graph in (each for each in user.all_input_nodes if each.op == "get_attr"):
        if isinstance(module := getattr(user.graph.owning_module, graph.target, None), torch.fx.GraphModule):
            inner = reversed(module.graph.find_nodes(op="placeholder"))
            yield from (inside for inside, outside in zip(inner, reversed(operands), strict=False) if outside is node)
