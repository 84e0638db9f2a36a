"""The memory guard, and the libraries that a fit imports."""

import subprocess
import sys
import textwrap

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx._utils import memory

MEGABYTE = 10**6
# By cgroup version: the membership line, the mount directory, the limit and usage files, the key prefix.
CGROUPS = {
    2: ("0::/jobs/one", "", "memory.max", "memory.current", ""),
    1: ("4:cpu,memory:/jobs/one", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def run_python(code):
    command = [sys.executable, "-X", "utf8", "-c", textwrap.dedent(code)]
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def million_tasks():
    n = 1_000_000
    return mr.Problem(np.ones((n, 1)), np.ones(n), np.arange(n))


@pytest.fixture(params=CGROUPS)
def write_cgroup(request, monkeypatch, tmp_path):
    """A function that writes a group's files in a mock hierarchy. Its sizes are in megabytes."""
    membership, mount, limit_file, usage_file, prefix = CGROUPS[request.param]
    monkeypatch.setattr(memory, "MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    (tmp_path / "cgroup").write_text(f"7:pids:/other\n{membership}\n", "ascii")

    def write_group(path, limit, usage=0, **statistics):
        directory = tmp_path / mount / path
        directory.mkdir(parents=True, exist_ok=True)
        (directory / limit_file).write_text(f"{limit * MEGABYTE}\n" if limit else "max\n", "ascii")
        (directory / usage_file).write_text(f"{usage * MEGABYTE}\n", "ascii")
        lines = [f"{prefix}{key} {size * MEGABYTE}\n" for key, size in statistics.items()]
        (directory / "memory.stat").write_text("".join(lines), "ascii")

    return write_group


def assert_headroom(megabytes):
    memory.check_memory(megabytes * MEGABYTE, "work", "use less")
    with pytest.raises(mr.TooLargeError, match=r"work needs about 0\.\d GB .*; use less"):
        memory.check_memory(megabytes * MEGABYTE + 1, "work", "use less")


@pytest.mark.parametrize("path", ["jobs/one", "jobs", ""])
def test_cgroup_usage_is_subtracted(write_cgroup, path):
    write_cgroup("jobs/one", limit=None, usage=10)
    write_cgroup(path, limit=1000, usage=850)
    assert_headroom(150)


def test_page_cache_is_available(write_cgroup):
    write_cgroup("jobs/one", limit=1000, usage=990, active_file=100, inactive_file=90, shmem=300)
    assert_headroom(200)


def test_other_controller_paths_are_ignored(write_cgroup):
    write_cgroup("jobs/one", limit=200)
    write_cgroup("other", limit=1)
    assert_headroom(200)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda problem: mr.solve(problem, "cvxpy"),
        lambda problem: mr.solve(problem.replace(penalties=[mr.CustomPenalty(cp.trace, on="L")])),
        lambda problem: mr.l_model(problem, np.ones((problem.n_tasks, 1))),
        lambda problem: mr.solve(problem.replace(gamma0=np.inf)).laplacian,
    ],
    ids=["reference", "penalty", "l_model", "dense laplacian"],
)
def test_error_states_size_and_remedy(million_tasks, call):
    with pytest.raises(mr.TooLargeError, match=r"needs about [\d,.]+ GB.*; use "):
        call(million_tasks)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_address_space_limit():
    output = run_python("""
        import cvxpy, numpy as np, psutil, scipy.sparse as sp
        import mrmtl_cvx as mr

        def build_problem(n, d):
            return mr.Problem(sp.eye_array(n, d), np.ones(n), np.arange(n))

        mr.solve(build_problem(300, 2))
        cap = psutil.Process().memory_info().vms + 500_000_000
        psutil.Process().rlimit(psutil.RLIMIT_AS, (cap, cap))
        for n, d, backend in [(1500, 2, "cvxpy"), (2000, 100_000, "fast"), (1500, 2, "fast")]:
            try:
                print(mr.solve(build_problem(n, d), backend).certificate.ok)
            except (mr.TooLargeError, MemoryError) as error:
                print(type(error).__name__)
    """)
    assert output.split() == ["TooLargeError", "TooLargeError", "True"]


@pytest.mark.slow
def test_fast_fit_imports_no_heavy_library():
    output = run_python("""
        import sys
        import mrmtl_cvx as mr

        print(mr.solve(mr.Problem([[1], [2], [3]], [1, -1, 1], [0, 0, 1], loss="hinge")), file=sys.stderr)
        print(*{"cvxpy", "sklearn", "pandas", "matplotlib"} & sys.modules.keys())
    """)
    assert output.split() == []
