"""The config entries that only steer logs, dumps, caches, compile workers and PyTorch's own debugging aids."""

from __future__ import annotations

import re

# Exact names from torch 2.11 to 2.16. An entry that is not here travels into a repro.
_BY_MODULE = {
    "torch._dynamo.config": """
        _save_config_ignore automatic_dynamic_remote_pgo base_dir debug_dir_root disable dynamo_profiler
        log_compilation_metrics log_file_name log_graph_in_out_metadata repro_after repro_forward_only
        repro_ignore_non_fp repro_level repro_tolerance suppress_errors verbose
    """,
    "torch._functorch.config": """
        _save_config_ignore debug_partitioner enable_autograd_cache enable_remote_autograd_cache
        memory_budget_pareto_dir
    """,
    "torch._inductor.config": """
        _cache_config_ignore_prefix _save_config_ignore aot_inductor.debug_intermediate_value_printer
        aot_inductor.debug_symbols aot_inductor.dump_aoti_minifier aot_inductor.output_path aot_inductor.repro_level
        aten_distributed_optimizations.log_final_collectives_estimations autoheuristic_log_path autotune_remote_cache
        bundled_autotune_remote_cache compile_threads compile_worker_mode compile_worker_wait_timeout
        compile_worker_watchdog_interval_seconds cuda.binary_remote_cache_force_write cuda.cutlass_dir
        cuda.upload_to_binary_remote_cache cuda.use_binary_remote_cache cutlass.binary_remote_cache_force_write
        cutlass.cutlass_dir cutlass.upload_to_binary_remote_cache cutlass.use_binary_remote_cache debug debug_fusion
        debug_ir_traceback force_disable_caches fx_graph_cache fx_graph_remote_cache global_cache_dir log_tlparse
        non_blocking_remote_cache_write profile_bandwidth_output remote_gemm_autotune_cache rocm.ck_dir
        torchinductor_worker_logpath triton.debug_dump_kernel_inputs triton.proton_output_dir verbose_progress
        worker_log_path worker_start_method worker_suppress_logging xpu.binary_remote_cache_force_write
        xpu.cutlass_dir xpu.upload_to_binary_remote_cache xpu.use_binary_remote_cache
    """,
    "torch.compiler.config": """
        cache_key_tag force_disable_caches job_id log_file_name pgo_extra_read_key pgo_extra_write_key verbose
    """,
    "torch.fx.experimental._config": """
        extended_debug_cpp extended_debug_create_symbol extended_debug_current_loc extended_debug_guard_added
    """,
}
TOOLING_ENTRIES = frozenset(f"{module}.{key}" for module, keys in _BY_MODULE.items() for key in keys.split())
_DEBUG_TRACE = r"torch\._inductor\.config\.trace\.\w+"  # the section that says what goes into torch_compile_debug/

TOOLING = re.compile(rf"\A(?:{'|'.join(map(re.escape, sorted(TOOLING_ENTRIES)))}|{_DEBUG_TRACE})\Z")
