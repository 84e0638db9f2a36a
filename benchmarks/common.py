"""Command-line arguments, timing and Markdown tables for the benchmarks."""

import argparse
import json
import subprocess
import time
from pathlib import Path

from tabulate import tabulate

import mrmtl_cvx as mr


def create_parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--data", type=Path, help="the public data sets; rows that need them are otherwise skipped"
    )
    result.add_argument(
        "--only", default="", help="run only the rows or tables whose name contains this text"
    )
    return result


def parse_data_arguments(description):
    """Parse the arguments of a benchmark whose every row needs the public data."""
    parser = create_parser(description)
    args = parser.parse_args()
    if not args.data:
        parser.error("this benchmark needs --data")
    return args


def evaluate_in_subprocess(python, module, call):
    """Return the JSON value of a call in a benchmark module, in a new process on one thread.

    `python` may have another release installed, so the working directory is kept off its path.
    """
    code = f"""import json, sys, mrmtl_cvx
sys.path.append({str(Path(__file__).parents[1])!r})
from benchmarks.{module} import *
from threadpoolctl import threadpool_limits
with threadpool_limits(1): print(json.dumps({call}))"""
    return json.loads(subprocess.run([python, "-P", "-c", code], stdout=subprocess.PIPE, check=True).stdout)


def measure_time(function, budget=1.0):
    """Return the minimum time of up to nine runs within about `budget` seconds, and the last result."""
    times = []
    while not times or (sum(times) < budget and len(times) < 9):
        start_time = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start_time)
    return min(times), result


def build_problem(case):
    """Return a benchmark case as a new `Problem`, so that nothing is cached from an earlier run."""
    return mr.Problem(*case.to_long_format(), loss=case.loss, C=case.C, gamma=case.gamma, gamma0=case.gamma0)


def require_certified(fit):
    assert fit.certificate.ok, fit.certificate
    return fit


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def print_table(title, header, rows):
    print(f"\n### {title}\n\n{tabulate(rows, header, 'github', disable_numparse=True)}", flush=True)
