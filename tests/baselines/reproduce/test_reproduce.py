from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from scipy.io import savemat

from mrmtl_cvx.baselines.reproduce.kernel import fit_kernel_model
from mrmtl_cvx.baselines.reproduce.runs import Errors
from mrmtl_cvx.baselines.reproduce.sarcos import draw_rows, read_sarcos
from mrmtl_cvx.cli import main
from mrmtl_cvx.metrics import nmse


def parse_cells(printed, size):
    row = next(line for line in printed.splitlines() if line.startswith(f"| {size} "))
    return [cell.split() for cell in row.split("|")[2:-1]]


@pytest.fixture
def sarcos_files(tmp_path):
    """Two files in Sarcos's layout that share 50 of their 400 rows. Noise is 1% of each torque's variance."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 21))
    Y = X @ rng.normal(size=(21, 7))
    table = np.c_[X, Y + 0.1 * Y.std(axis=0) * rng.normal(size=Y.shape)]
    savemat(tmp_path / "a.mat", {"sarcos_inv": table[:300]})
    savemat(tmp_path / "b.mat", {"sarcos_inv_test": table[250:]})
    return table, str(tmp_path / "a.mat"), str(tmp_path / "b.mat")


def test_duplicate_rows_are_removed(sarcos_files):
    table, first, second = sarcos_files
    assert sorted(np.hstack(read_sarcos(first, second)).tolist()) == sorted(table.tolist())
    assert read_sarcos(second)[1].shape == (150, 7)


def test_joints_are_sampled_independently():
    train = draw_rows(1000, 10, seed=0)
    assert train.sum(axis=0).tolist() == [10] * 7 and train.any(axis=1).sum() > 60


@pytest.mark.slow
def test_sarcos_report(sarcos_files, capsys):
    assert main(["reproduce", "sarcos", *sarcos_files[1:], "--sizes", "100", "--repeats", "2"]) == 0
    printed = capsys.readouterr().out
    row = parse_cells(printed, 100)
    assert [cell[3:] for cell in row] == [["(0.166)"], ["(0.119)"], ["(0.338)"], ["(0.120)"], [], []]
    # Least squares in 22 unknowns from 100 rows adds about 29% to the noise.
    *linear, kernel = (float(cell[0]) for cell in row)
    assert linear == pytest.approx([0.0128] * 5, rel=0.2)
    assert 0.01 < kernel < 0.02  # The kernel only approximates a linear function.
    assert "400 distinct rows" in printed and "reaches the paper's figures: **holds**" in printed


def test_sarcos_invalid_input(sarcos_files, tmp_path, capsys):
    (tmp_path / "text.mat").write_text("x,y\n1,2\n" * 40, "utf-8")
    (tmp_path / "truncated.mat").write_bytes(Path(sarcos_files[1]).read_bytes()[:1000])
    savemat(tmp_path / "other.mat", {"X": np.ones((3, 3))})
    for name in ("text.mat", "truncated.mat", "other.mat", "absent.mat"):
        assert main(["reproduce", "sarcos", str(tmp_path / name)]) == 2
        assert name in capsys.readouterr().err
    assert main(["reproduce", "sarcos", sarcos_files[2], "--sizes", "150"]) == 2
    assert "too few" in capsys.readouterr().err


def test_claim_outcomes():
    def make_run(error):
        return {"MRMTL": error, "single-task": 2.0, "cCMTL": 1.0, "RegMTL": 3.0}

    def check_claim(runs):
        return Errors(runs).check_lowest_error("MRMTL", "Best")

    good = [make_run(0.5), make_run(1.1)]
    bad = [make_run(1.2), make_run(1.2)]
    assert check_claim({10: good}) == "- Best: **holds**. At 10 rows: 20.0% below cCMTL, lower in 1 of 2."
    assert (
        check_claim({10: bad}) == "- Best: **does not hold**. At 10 rows: 20.0% above cCMTL, lower in 0 of 2."
    )
    assert "**holds only at 20 rows**" in check_claim({10: bad, 20: good})


@pytest.mark.slow
def test_synthetic_figures_and_overwrite_guard(tmp_path, capsys):
    command = ["reproduce", "synthetic", "--sizes", "40", "--repeats", "1", "-o", str(tmp_path)]
    (tmp_path / "figure2.png").write_text("existing", "utf-8")
    assert main(command) == 2 and (tmp_path / "figure2.png").read_text("utf-8") == "existing"
    assert main([*command, "--force"]) == 0
    single_task, mrmtl, clustered, regmtl, tuned = (
        float(cell[0]) for cell in parse_cells(capsys.readouterr().out, 40)
    )
    assert max(mrmtl, clustered, tuned) < min(single_task, regmtl)
    assert all(imread(tmp_path / f"figure{k}.png")[..., :3].std() > 0.05 for k in (1, 2))


@pytest.mark.slow
def test_kernel_features_beat_published_error(data_directory):
    X, Y = read_sarcos(data_directory / "sarcos_inv_test.mat")
    train = draw_rows(len(X), 50, seed=0)
    table, test = (np.c_[X[rows], joint] for rows, joint in map(np.nonzero, (train, ~train)))
    predicted = fit_kernel_model(table, Y[train]).predict(test)
    assert nmse(Y[~train], predicted, test[:, -1]) < 0.171
