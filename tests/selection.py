"""Which tests `make quick` runs, and which `make test` starts with. Run, it prints the former."""

# A little of each folder, in a minute on two cores. None of them downloads a model.
QUICK = [
    "tests/bench/test_workloads.py",
    "tests/bounds/test_shares.py",
    "tests/cli/test_flags.py",
    "tests/cli/test_outputs.py",
    "tests/cuda/test_sampling.py",
    "tests/deploy/test_kubernetes.py",
    "tests/docs/test_surface.py",
    "tests/engine/test_cache_salt.py",
    "tests/engine/test_private_cache.py",
    "tests/engine/test_windows.py",
    "tests/faults/test_dying_roles.py::test_block_of_a_killed_worker_is_finished_by_another",
    "tests/files/test_formats.py",
    "tests/files/test_rows.py",
    "tests/http/test_conversations.py",
    "tests/images/test_requests.py",
    "tests/job_list/test_records.py",
    "tests/kept/test_format.py",
    "tests/kernels/test_attention.py",
    "tests/kernels/test_matmul.py",
    "tests/model/test_quantized_checkpoints.py",
    "tests/monitor/test_figures.py",
    "tests/packaging/test_wheel.py::test_wheel_has_one_top_level_package",
    "tests/outputs/test_summary.py",
    "tests/parsing/test_replies.py",
    "tests/plan/test_map.py",
    "tests/plan/test_order.py",
    "tests/pooling/test_cutting.py",
    "tests/queue/test_request.py",
    "tests/queue/test_transitions.py",
    "tests/runner/test_places.py",
    "tests/scheduling/test_windows.py",
    "tests/sdk/test_table.py",
    "tests/several/test_names.py",
    "tests/steps/test_checks.py",
    "tests/upstream/test_dialects.py",
    "tests/vllm/test_launch.py",
]

# One process runs a whole file, so a long file that started late would keep the others idle.
LONGEST = [
    "tests/docs/test_examples.py",
    "tests/engine/test_equality.py",
    "tests/monitor/test_dashboard.py",
    "tests/kernels/test_sanitizer.py",
    "tests/cuda/test_families.py",
    "tests/cuda/test_kernels.py",
    "tests/model/test_runners.py",
    "tests/scheduling/test_scheduler.py",
]

if __name__ == "__main__":
    print(*QUICK)
