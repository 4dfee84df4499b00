"""An exception as a Divergence: its root cause, where it was raised, and the line that it points at."""

from __future__ import annotations

import ast
import linecache
import os
import re
import traceback

import torch

from reprokit import compat
from reprokit.model.errors import FULL_DISK, CannotTest, OutOfMemory, is_full_disk
from reprokit.model.origins import is_installed
from reprokit.model.outcome import NO_SITE, Divergence, Kind, gist, marker, telling_digits
from reprokit.model.paths import belongs_to_a_tool
from reprokit.model.quiet import parse_quietly

_MAX_DETAIL = 8000
_NO_FRAME = traceback.FrameSummary("", 0, "", line="")
_HOST_IS_FULL = re.compile(r"DefaultCPUAllocator: can't allocate|std::bad_alloc|Killed signal terminated program")
_GPU_IS_FULL = re.compile(r"(CUDA\]?|driver error)[\w ]*:? out of memory|ALLOC(ATION)?_FAILED|_OUT_OF_MEMORY")
# Without memory for a handle or a workspace, these libraries name another cause.
_GPU_LIBRARY_FAILS = re.compile(r"(?i)cu(blas|dnn|solver|sparse|fft)|unable to find an engine")
_ROOM_FOR_A_LIBRARY = 2**29
_REMEDIES = {
    "InvalidCxxCompiler": "Install a C++ compiler, or point CXX at one.",
    "InvalidBackend": "Name a registered backend, or give it as module:function.",
    "OutOfMemoryError": "Free memory on the device.",
    "MemoryError": "Free memory.",
}


def root_cause(error: BaseException) -> BaseException:
    """Follow the chain for as long as the outer exception only repeats the inner one."""
    seen = {id(error)}
    while True:
        inner = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
        if not isinstance(inner, BaseException) or id(inner) in seen:
            return error
        first_line = str(inner).strip().partition("\n")[0] or type(inner).__name__
        if first_line not in str(error) and repr(inner) not in str(error):
            return error
        seen.add(id(inner))
        error = inner


def headline(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # A compiler's own complaint comes after its long command line.
    complaints = [match[0] for line in lines[1:] if (match := re.search(r"(?<=: )(?:fatal )?error: .*", line))]
    if complaints:
        return complaints[0]
    # Triton puts the place first and the reason last.
    return lines[-1] if re.fullmatch(r"at \d+:\d+:", lines[0]) else lines[0]


def describe(error: BaseException, stage: str, call: int = 0, phase: str = "forward") -> Divergence:
    root = root_cause(error)
    name, text = type(root).__name__, headline(root)
    refuse_setup_problem(error)
    message = f"{name}: {text}" if text else name
    whole = f"{type(error).__name__}: {error}"
    markers = (marker(message), marker(text), name, type(error).__name__)
    lowered = re.search(r"^\s*target: (\w+\.\w+)", whole, re.M)
    return Divergence(
        stage,
        Kind.ERROR,
        (message + _sequel(root, text))[:400],
        call,
        phase,
        exception=name,
        frame="" if text.startswith("CUDA error") else _raising_frame(root),  # raised by whatever comes next
        gist=gist(text),
        site=" | ".join([_raising_statement(root), *_reason_for_break(root), *telling_digits(text)]) or NO_SITE,
        raising_line="" if text else next(iter(traceback.extract_tb(root.__traceback__)[::-1]), _NO_FRAME).line or "",
        marker=next(candidate for candidate in markers if candidate and candidate in whole),
        detail=whole
        if len(whole) <= _MAX_DETAIL
        else f"{whole[: _MAX_DETAIL // 2]}\n...\n{whole[-_MAX_DETAIL // 2 :]}",
        op=lowered[1] if lowered else None,
    )


def _sequel(error: BaseException, line: str) -> str:
    """What a line that ends in a colon announces."""
    rest = str(error).partition(line)[2].strip() if line.endswith(":") else ""
    return rest and " " + rest.splitlines()[0]


def line_in(error: BaseException, filename: str) -> int | None:
    """The line of `forward` that the traceback, or the compiler's account of the user's code, names."""
    text = "".join(traceback.format_exception(error))
    lines = re.findall(rf'File "{re.escape(filename)}", line (\d+), in forward', text)
    return int(lines[-1]) if lines else None


def _raising_frame(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return ""
    last = frames[-1]
    # Generated code has a new file name each time.
    in_torch = last.filename.startswith(compat.TORCH_FOLDER)
    return f"{os.path.basename(last.filename) if in_torch else ''}:{re.sub(r'_?[0-9]+$', '', last.name)}"


def _raising_statement(error: BaseException) -> str:
    """Return what tells an `assert` or `raise` from others where the gist of its message does not.

    That is the statement without its names if the message has no words, and else the digits that it spells out.
    """
    frame = next(iter(traceback.extract_tb(error.__traceback__)[::-1]), _NO_FRAME)
    has_words = re.search(r"[A-Za-z]{2}", gist(headline(error)).replace("NAME", ""))
    is_generated = frame.filename.startswith("<") or belongs_to_a_tool(frame.filename)  # its digits may be sizes
    if not frame.line or (
        has_words and (is_generated or is_installed(frame.filename) or not re.search(r"\d", str(error)))
    ):
        return ""
    try:
        nodes = ast.walk(parse_quietly("".join(linecache.getlines(frame.filename))))
    except (SyntaxError, ValueError):
        return ""
    for node in nodes:
        if isinstance(node, ast.Assert | ast.Raise) and node.lineno <= (frame.lineno or 0) <= (node.end_lineno or 0):
            if has_words:
                texts = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
                return " ".join(re.findall(r"\d+", " ".join(text for text in texts if isinstance(text, str))))
            for name in (inner for inner in ast.walk(node) if isinstance(inner, ast.Name)):
                name.id = "_"  # a repro may have to spell it otherwise
            return ast.unparse(node)
    return ""


def _reason_for_break(error: BaseException) -> list[str]:
    """Dynamo's headline names only the sort of graph break, as that a function was skipped, and not which."""
    reasons = re.findall(r"(?m)^\s*Explanation: (.*)", str(error))[:1]
    # Objects are printed with the names of their variables.
    return [gist(re.split(r"\w+Variable\(|<", reason)[0]) for reason in reasons]


def refuse_setup_problem(error: BaseException) -> None:
    """Raise CannotTest if the error speaks of the machine and not of the program."""
    root = root_cause(error)
    name, text = type(root).__name__, headline(root)
    if isinstance(root, MemoryError) or _HOST_IS_FULL.search(text):
        name = "MemoryError"
    if _GPU_IS_FULL.search(text) or (_GPU_LIBRARY_FAILS.search(text) and _gpu_is_nearly_full()):
        name = "OutOfMemoryError"
    if name in compat.inductor.SETUP_ERRORS or name == "MemoryError":
        raise (OutOfMemory if "Memory" in name else CannotTest)(
            f"{name}: {text} {_REMEDIES.get(name, '')}".strip()
        ) from None
    if "in combination with fork-based multiprocessing" in text:
        raise CannotTest("autograd refuses to run in a forked process. Set REPROKIT_START_METHOD=spawn.") from None
    if is_full_disk(str(error)):
        raise CannotTest(FULL_DISK) from None


def as_reason(error: BaseException) -> str:
    """Say in a few words why something could not be recorded."""
    return str(error) if isinstance(error, CannotTest) else f"{type(error).__name__}: {headline(error)}"[:200]


def _gpu_is_nearly_full() -> bool:
    try:
        return bool(torch.cuda.is_initialized() and torch.cuda.mem_get_info()[0] < _ROOM_FOR_A_LIBRARY)
    except RuntimeError:  # the context is lost, which lack of memory does not cause
        return False
