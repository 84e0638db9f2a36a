"""A correctness oracle for third-party solvers. It integrates with pytest but does not require it."""

from .case import Case, make_case
from .catalogue import case_files, cases, get_case, random_cases
from .checks import check_l_step, check_solver, check_w_step
from .clustered import assert_clustered, judge_clustered
from .convention import Convention, ConventionCase
from .formats import read_answer, read_case, write_case
from .loss_check import check_loss
from .oracle import (
    assert_l_step,
    assert_stationary,
    assert_w_step,
    judge_l_step,
    judge_stationary,
    judge_w_step,
)
from .verdict import Diagnosis, OracleError, Verdict, WrongAnswer

__all__ = [
    "Case",
    "Convention",
    "ConventionCase",
    "Diagnosis",
    "OracleError",
    "Verdict",
    "WrongAnswer",
    "assert_clustered",
    "assert_l_step",
    "assert_stationary",
    "assert_w_step",
    "case_files",
    "cases",
    "check_l_step",
    "check_loss",
    "check_solver",
    "check_w_step",
    "get_case",
    "judge_clustered",
    "judge_l_step",
    "judge_stationary",
    "judge_w_step",
    "make_case",
    "random_cases",
    "read_answer",
    "read_case",
    "write_case",
]
