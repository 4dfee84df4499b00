"""Which environment variables travel into a repro."""

import ast
import importlib.util
import re
from collections import defaultdict
from pathlib import Path

import pytest

from reprokit.model.variables import CHANGES_RESULTS, ONLY_TOOLING
from reprokit.protocol.environment import belongs_to_case, case_env, worker_environment

SCANNED = """
    __init__.py _utils_internal.py _decomp _dynamo _export _functorch _higher_order_ops _inductor _library _native
    _prims _prims_common _refs _subclasses autograd backends compiler export fx nn
"""


def variables_read_by(source):
    values, places = defaultdict(list), []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.For(ast.Name(name), value):
                values[name].append(value)
            case ast.Call(ast.Name() | ast.Attribute() as function, arguments, keywords):
                places += [keyword.value for keyword in keywords if (keyword.arg or "").startswith("env_name")]
                if re.search(r"environ\.get$|env\w*$", ast.unparse(function)):
                    places += arguments[:1]
            case ast.Subscript(ast.Attribute(attr="environ"), key, ast.Load()):
                places.append(key)
            case ast.Compare(key, _, [ast.Attribute(attr="environ")]):
                places.append(key)
            case ast.Constant(str(text)) if re.match(r"TORCH(INDUCTOR|DYNAMO)_\w", text):
                places.append(node)
    places += [value for place in places if isinstance(place, ast.Name) for value in values[place.id]]
    texts = [getattr(item, "value", None) for place in places for item in getattr(place, "elts", [place])]
    return {text for text in texts if isinstance(text, str) and re.fullmatch(r"[A-Z][A-Z_0-9]+", text)}


def variables_read_in(folder):
    found = {}
    for part in map(folder.joinpath, SCANNED.split()):
        for path in [part] if part.is_file() else part.rglob("*.py"):
            source = path.read_text(encoding="utf-8")
            if re.search(r"environ\b|getenv|env_name_|_env\(", source):
                found.update(dict.fromkeys(variables_read_by(source), str(path.relative_to(folder))))
    return found


def test_the_scan_finds_every_way_to_read_a_variable():
    source = """
NAME = "V5"
os.environ.get("V1"), os.getenv("V2"), os.environ["V3"], "V4" in os.environ, os.environ.get(NAME)
Config(env_name_force="V6", env_name_default=["V7", "V8"]), get_tristate_env("V9")
os.environ["WRITTEN"] = "1"
"""
    assert variables_read_by(source) == {f"V{number}" for number in range(1, 10)}


def test_every_variable_that_torch_reads_is_in_one_list():
    found = variables_read_in(Path(importlib.util.find_spec("torch").origin).parent)
    assert len(found) > 250
    unknown = [f"{name} ({path})" for name, path in found.items() if name not in CHANGES_RESULTS | ONLY_TOOLING]
    assert not unknown, f"add these to reprokit/model/variables.py: {', '.join(unknown)}"
    assert not CHANGES_RESULTS & ONLY_TOOLING


@pytest.mark.parametrize(
    "setting",
    [
        "TORCHINDUCTOR_PROLOGUE_FUSION=0",
        "TORCHINDUCTOR_COORDINATE_DESCENT_CHECK_ALL_DIRECTIONS=1",
        "TORCHINDUCTOR_CPP_DYNAMIC_THREADS=1",
        "TORCHINDUCTOR_CPP_GEMM_CACHE_BLOCKING=4,1,10",
        "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS=ATEN,TRITON",
        "TORCHINDUCTOR_CPP_MARCH=x86-64-v3",
        r"TORCHINDUCTOR_CUTLASS_ALLOWLIST=cutlass3x_sm90_tensorop_s64x128x16gemm_\w+",
        "TORCH_COMPILE_DYNAMIC_SOURCES=L['token'],L['key']",
        "CUBLAS_WORKSPACE_CONFIG=:4096:8",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16",
        "OMP_NUM_THREADS=3",
        "CI=true",
    ],
)
def test_a_setting_travels(setting):
    assert belongs_to_case(*setting.split("=", 1))


def test_tooling_and_unknown_names_stay_behind():
    names = """
        TORCHDYNAMO_DISABLE TORCHINDUCTOR_FX_GRAPH_CACHE TORCHINDUCTOR_AUTOGRAD_CACHE TORCHINDUCTOR_COMPILE_THREADS
        TORCH_LOGS TORCHINDUCTOR_REDIS_HOST TORCH_COMPILE_JOB_ID CXX HF_TOKEN TORCHINDUCTOR_API_KEY ATEN_PASSWORD
    """
    assert case_env({**dict.fromkeys(names.split(), "1"), "MKL_NUM_THREADS": "2"}) == (("MKL_NUM_THREADS", "2"),)


@pytest.mark.parametrize(
    "value",
    [
        "/home/ada/passes",
        "~ada",
        r"C:\Users\ada",
        "https://example.com",
        "ada:word@example.com",
        "password=word",
        "hf_" + "aB" * 8,
        "0f" * 16,
        "native -fplugin=other.so",
    ],
)
def test_a_private_value_stays_behind(value):
    assert not belongs_to_case("TORCHINDUCTOR_CPP_MARCH", value)


def test_what_reprokit_sets_for_workers_does_not_travel():
    assert case_env(worker_environment(())) == ()
