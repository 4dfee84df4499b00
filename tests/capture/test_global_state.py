"""The statements for torch's flags and config recreate them in a new process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

from reprokit.protocol.environment import plain_environment

pytestmark = pytest.mark.slow

DYNAMO, INDUCTOR = "torch._dynamo.config", "torch._inductor.config"
# What the user writes is what the repro says.
ASSIGNMENTS = [
    "torch.backends.cudnn.enabled = False",
    "torch.backends.cudnn.benchmark = True",
    "torch.backends.cudnn.deterministic = True",
    "torch.backends.cudnn.allow_tf32 = False",
    'torch.backends.cudnn.rnn.fp32_precision = "ieee"',
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cuda.matmul.allow_fp16_accumulation = True",
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
    'torch.backends.fp32_precision = "tf32"',
    'torch.backends.mkldnn.conv.fp32_precision = "bf16"',
    "torch.backends.mkldnn.enabled = False",
    "torch.backends.mkldnn.deterministic = True",
    "torch.backends.miopen.immediate = True",
    'torch.backends.quantized.engine = "qnnpack"',
    "torch.utils.deterministic.fill_uninitialized_memory = False",
    f"{DYNAMO}.specialize_int = True",
    f"{INDUCTOR}.cpp.simdlen = 1",
    f"{INDUCTOR}.debug_index_asserts = True",
    "torch._export.config.use_legacy_dynamo_graph_capture = False",
    "torch.fx.experimental._config.use_duck_shape = False",
]
CALLS = {
    "torch.set_num_threads(37)": "torch.get_num_threads()",
    "torch.set_default_dtype(torch.float64)": "torch.get_default_dtype()",
    "torch.set_flush_denormal(True)": "(torch.tensor(2e-38) / 4).item()",
    'torch.set_float32_matmul_precision("high")': "torch.get_float32_matmul_precision()",
    "torch.set_autocast_cache_enabled(False)": "torch.is_autocast_cache_enabled()",
    "torch.use_deterministic_algorithms(True)": f"{INDUCTOR}.deterministic",
    "torch.use_deterministic_algorithms(True, warn_only=True)": "torch.get_deterministic_debug_mode()",
    "torch.autograd.set_detect_anomaly(True, check_nan=False)": "torch.is_anomaly_check_nan_enabled()",
    "torch.backends.mha.set_fastpath_enabled(False)": "torch.backends.mha.get_fastpath_enabled()",
    "torch.backends.nnpack.set_flags(False)": "torch._C._get_nnpack_enabled()",
    "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)": "torch._C._get_math_sdp_allow_fp16_bf16_reduction()",
}
AS_WRITTEN = {**{line: line.partition(" = ")[0] for line in ASSIGNMENTS}, **CALLS}
CHANGED = {
    **{code: (code, getter) for code, getter in AS_WRITTEN.items()},
    "sdpa priority": (
        "from torch.nn.attention import sdpa_kernel, SDPBackend\n"
        "torch.kept = sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True)\n"
        "torch.kept.__enter__()",
        "torch._C._get_sdp_priority_order(), torch.nn.attention._cur_sdpa_kernel_backends()",
    ),
    "split k": (
        "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)",
        "torch._C._get_cublas_allow_fp16_reduced_precision_reduction()",
    ),
    "alias": (f"{DYNAMO}.cache_size_limit = 3", f"{DYNAMO}.recompile_limit"),
    "changed in place": (
        f"{INDUCTOR}.post_grad_fusion_options['batch_linear_post_grad'] = {{}}",
        f"{INDUCTOR}.post_grad_fusion_options",
    ),
    "deterministic but for Inductor": (
        f"torch.use_deterministic_algorithms(True); {INDUCTOR}.deterministic = False",
        f"torch.are_deterministic_algorithms_enabled(), {INDUCTOR}.deterministic",
    ),
}
UNCHANGED = {
    "reading": (
        "from reprokit.compat.config import CONFIG_MODULES\n"
        "for name in CONFIG_MODULES:\n"
        "    for key in sys.modules[name]._config: getattr(sys.modules[name], key)",
        "0",
    ),
    "patched and restored": (f"with {DYNAMO}.patch(specialize_int=True): pass", "0"),
    "tooling": (f"{DYNAMO}.verbose = True; torch.compiler.config.job_id = 'private'", "0"),
    "compiling": (
        "import torch._inductor.compile_fx\n"
        "torch.compile(lambda x: x.t())(torch.ones(2, 2))\n"
        "torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))",
        "0",
    ),
}
VARIABLES = {
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1",
    "TORCHINDUCTOR_PROLOGUE_FUSION": "0",
    "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_SHAPES": "0",
}
WITH_VARIABLES = {
    "left": ("pass", "0"),
    "overruled": (f"{INDUCTOR}.prologue_fusion = True", f"{INDUCTOR}.prologue_fusion"),
}

NOT_CARRIED = {
    "a case's settings hold it": """
        _set_grad_enabled set_grad_enabled set_rng_state set_autocast_cpu_dtype set_autocast_cpu_enabled
        set_autocast_dtype set_autocast_enabled set_autocast_gpu_dtype
    """,
    "another way to set what is carried": """
        _set_cublas_allow_tf32 _set_default_tensor_type set_default_tensor_type set_deterministic_debug_mode
        torch.backends.set_flags torch.backends.cudnn.set_flags torch.backends.miopen.set_flags
        torch.backends.mkldnn.fp32_precision torch.backends.opt_einsum.set_flags
    """,
    "carried on the builds that have it": "_set_onednn_allow_tf32 _set_rocm_fa_preferred_backend",
    "of one object": """
        _set_conj _set_neg _set_tensor_metadata _set_throw_on_mutable_data_ptr _set_generator_metaclass
        _set_warn_deprecated_on_mutable_data_ptr _set_fake_constant _set_fake_device _set_fake_dispatch_keys
        _set_fake_item_memo _set_fake_sym_memo _set_real_tensor _set_storage_access_error_msg
        _set_storage_data_ptr_access_error_msg
    """,
    "torch sets it for the time of a call": """
        _set_cached_tensors_enabled _set_dispatch_mode _set_fwd_grad_enabled _set_graph_exec_group
        _set_meta_in_tls_dispatch_include _set_multithreading_enabled _set_only_lift_cpu_tensors
        _set_skip_next_torch_function _set_torch_function_state _set_view_replay_enabled
        _set_native_aot_unconditional_masked _set_grad_layout_enforcement_enabled
    """,
    "warnings, checks and printing": """
        _set_backcompat_broadcast_warn _set_backcompat_keepdim_warn _set_check_sparse_tensor_invariants
        _set_print_stack_traces_on_fatal_signal _set_thread_name _set_warnAlways set_warn_always set_printoptions
        _set_warn_on_accumulate_grad_stream_mismatch _cuda_set_sync_debug_mode set_vital
    """,
    "TorchScript, data loaders, DTensor, capture by hand and other devices": """
        _set_graph_executor_optimize _set_should_use_format_with_string_table _set_tracing_state _set_value_trace
        set_num_interop_threads _set_worker_pids _set_worker_signal_handlers _set_dtensor_allow_implicit_replication
        _set_override_stale_capture_stream _set_default_mobile_cpu_allocator set_autocast_ipu_dtype
        set_autocast_ipu_enabled set_autocast_xla_dtype set_autocast_xla_enabled
    """,
    "it would move the repro's own inputs, and a graph names its devices": "set_default_device",
    "it switches kernels from other packages": """
        _set_sdp_use_fa3 _set_sdp_use_fa4 torch.backends.python_native.enable_dispatch_keys
        torch.backends.python_native.enable_operations
    """,
    "reading it needs the GPU, and its environment variable travels": """
        torch.backends.cuda.blas_workspace_size torch.backends.cuda.cublas_workspace_size
        torch.backends.cuda.cublaslt_workspace_size
    """,
}


def run_trips(cases, mixes, variables=None):
    process = subprocess.run(
        [sys.executable, Path(__file__).with_name("state_trips.py"), json.dumps({"cases": cases, "mixes": mixes})],
        env={**plain_environment(), "PYTHONPATH": str(ROOT), **(variables or {})},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def trips():
    return run_trips({**CHANGED, **UNCHANGED}, mixes=80)


@pytest.fixture(scope="module")
def trips_with_variables():
    return run_trips(WITH_VARIABLES, mixes=0, variables=VARIABLES)


def assert_recreated(trip):
    assert "error" not in trip, trip["error"]
    assert trip["applied"] == trip["shown"], (trip["code"], trip["late"])


@pytest.mark.parametrize("name", CHANGED)
def test_a_change_is_recreated(trips, name):
    trip = trips["cases"][name]
    assert_recreated(trip)
    assert trip["shown"] != trips["new"][name]
    assert trip["early"] == trip["late"]
    if name in AS_WRITTEN:
        assert trip["late"] == [name]


@pytest.mark.parametrize("name", UNCHANGED)
def test_no_statement_without_a_change(trips, name):
    trip = trips["cases"][name]
    assert_recreated(trip)
    assert trip["early"] == trip["late"] == []


def test_every_mix_of_the_older_and_newer_precision_settings(trips):
    for trip in trips["precision"]:
        assert_recreated(trip)
        assert len(trip["late"]) <= len(trip["code"].splitlines()) + 1, trip


def test_what_a_variable_has_set_is_the_default(trips_with_variables):
    cases = trips_with_variables["cases"]
    assert not [line for line in cases["left"]["all"] if ".config." in line or "tf32 = True" in line]
    assert cases["overruled"]["late"] == [f"{INDUCTOR}.prologue_fusion = True"]
    for trip in trips_with_variables["precision"]:
        assert_recreated(trip)


def test_statements_need_no_import_but_those_that_a_repro_adds(trips):
    lines = [line for trip in trips["cases"].values() for line in trip["all"]]
    lines = [line for line in dict.fromkeys(lines) if not line.startswith((INDUCTOR, "torch._functorch.config"))]
    # These two load most of torch, so they come last.
    lines.sort(key=lambda line: line.startswith((DYNAMO, "torch.use_deterministic_algorithms")))
    process = subprocess.run(
        [sys.executable, "-c", "\n".join(["import torch", *lines])], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def test_looking_leaves_no_trace(trips):
    for look in trips["looks"]:
        assert (look["same"], look["warned"]) == (True, [])


def test_every_setter_of_torch_is_carried_or_listed(trips):
    from reprokit.compat import flags, precision

    templates = [*flags.READERS, *precision._SETTINGS.values(), precision._CUDNN_TF32]
    known = {template.replace("(", " ").split()[0] for template in templates}
    known.update(trips["called"], " ".join(NOT_CARRIED.values()).split())
    assert len(trips["setters"]) > 100
    assert [name for name in trips["setters"] if name not in known] == []


def test_every_config_module_is_carried_or_listed(trips):
    from reprokit.compat.config import CONFIG_MODULES

    collectives_and_files = ("torch.distributed.config", f"{INDUCTOR}_comms", "torch.utils.serialization.config")
    known = tuple(f"{name}." for name in (*CONFIG_MODULES, *collectives_and_files))
    assert [entry for entry in trips["entries"] if not entry.startswith(known)] == []


def test_only_entries_that_are_named_count_as_tooling(trips):
    from reprokit.capture.global_state import TOOLING
    from reprokit.capture.tooling import TOOLING_ENTRIES

    dropped = {entry for entry in trips["entries"] if TOOLING.search(entry)}
    assert {entry for entry in dropped if not entry.startswith(f"{INDUCTOR}.trace.")} <= TOOLING_ENTRIES
    assert len(dropped & TOOLING_ENTRIES) > 0.8 * len(TOOLING_ENTRIES)  # the rest are from other releases
    assert {f"{DYNAMO}.suppress_errors", f"{INDUCTOR}.fx_graph_cache", f"{INDUCTOR}.trace.enabled"} <= dropped
    for key in ("debug_index_asserts", "triton.debug_sync_kernel", "halide.debug", "log_softmax_fusion", "cpp.disable"):
        assert not TOOLING.search(f"{INDUCTOR}.{key}")
