"""The tests that start clusters and several trainers, and the order in which files are run."""

import time

import pytest

SLOW = (
    "test_it_ends_when_idle_or_when_told",
    "test_eval_check_and_chat_use_it",
    "test_cancelling_or_a_crashing_reward",
    "test_ray.py::test_a_run_outlives",
    "test_ray.py::test_what_the_cluster_cannot_do",
    "test_skypilot.py::test_a_preempted_run",
    "test_skypilot.py::test_skypilot_itself",
    "test_each_of_two_ranks_samples",
    "test_opd_shards_student_and_teacher",
    "sampler_then_uses[single_process=false]",
    "sampler_then_uses[merge_adapter=false]",
    "agrees_with_the_embedded_backend[2-",
    "test_episodes_run_ahead_while_the_engine_sleeps",
    "test_verls_worker_trains_the_merged_weights",
    "test_on_verl_the_engine_is_given_each_side",
    "test_the_kernels_keep_the_gradient_in_tritons_interpreter",
    "test_a_run_ahead_learns",
    "test_libraries.py::test_a_verifiers",
    "test_libraries.py::test_an_openenv",
    "test_the_agents_sdk",
    "test_an_agent_is_checked",
    "test_a_detached_run_is_cancelled_and_resumed",
    "test_a_shipped_config_trains",
    "test_dpo_on_two_verl_ranks",
    "test_the_example_notebook",
    "outside_the_checkout[dev]",
    "outside_the_checkout[git]",
)
# A worker takes a file at a time. These are long and wait much, so others must run beside them.
FIRST = (
    *("remote/test_ray.py", "engines/test_vllm.py", "backends/test_verl_child.py"),
    *("launch/test_warm_worker.py", "remote/test_skypilot.py", "environments/test_libraries.py"),
)
# Here --slow-until can still save time. The longer come first, so that the workers end together.
LAST = (
    *("test_release.py", "test_manual.py", "rollouts/test_agents.py", "api/test_objects.py"),
    *("evaluation/test_eval.py", "rollouts/test_ahead.py", "models/images/test_runs.py"),
    *("trainer/test_fast_paths.py", "supervision/test_drills.py"),
)


def pytest_addoption(parser):
    parser.addoption("--slow-until", type=float, help="Start no slow test after this Unix time.")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: listed in tests/slow.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(name in item.nodeid for name in SLOW):
            item.add_marker("slow")
    places = {f"tests/{name}": place for place, name in enumerate((*FIRST, None, *LAST))}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(FIRST)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    until = item.config.getoption("slow_until")
    if until and time.time() > until and item.get_closest_marker("slow"):
        pytest.skip("this machine has used up the time that --slow-until allows")


def pytest_terminal_summary(terminalreporter):
    for outcome in ("passed", "skipped"):
        for report in terminalreporter.getreports(outcome):
            if "slow" in report.keywords:
                terminalreporter.line(
                    f"slow, {outcome} in {report.duration:.0f} s: {report.nodeid}"
                )
