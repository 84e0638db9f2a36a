"""The check that each version's pinned model files share."""

import numpy as np

import mrmtl_cvx as mr


def assert_pinned_outputs(write, name):
    """Assert that the file `name` of the fixture module `write` reproduces the outputs saved beside it."""
    table, _, has_rows = write.FILES[name]
    outputs = write.collect_outputs(mr.load(write.DIRECTORY / f"{name}.npz"), table, has_rows)
    with np.load(write.DIRECTORY / "expected.npz") as expected:
        assert {f"{name}.{key}" for key in outputs} == {key for key in expected if key.startswith(f"{name}.")}
        for key, value in outputs.items():
            np.testing.assert_allclose(value, expected[f"{name}.{key}"], rtol=1e-9, atol=1e-10, err_msg=key)
