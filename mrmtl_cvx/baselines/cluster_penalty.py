"""The penalty of convex clustered MTL, with its matrix M minimised out."""

from functools import cached_property

import numpy as np

from .._utils.validation import Array


class ClusterPenalty:
    """The minimum of ρη(1 + η) tr(Wᵀ(ηI + M)⁻¹W) over tr M = k, 0 ⪯ M ⪯ I, and its derivatives, at one W.

    The optimal M has W's left singular vectors and the eigenvalues m = clip(tσ − η, 0, 1), for the t at which
    they sum to k. The minimum is a smooth convex function of W's singular values σ.

    Attributes:
        curvatures: the second derivative in each σ at fixed M.
    """

    def __init__(self, W: Array, k: int, rho: float, eta: float) -> None:
        self.W = W
        self.k = k
        self.eta = eta
        self.strength = rho * eta * (1 + eta)
        self.U, sigma, self.Vt = np.linalg.svd(W, full_matrices=False)
        self.sigma = np.maximum(sigma, 1e-16 * sigma[0] + 1e-150)
        knots = np.sort([[eta], [1 + eta]] / self.sigma, axis=None)
        t = np.interp(k, (knots[:, None] * self.sigma - eta).clip(0, 1).sum(axis=1), knots)
        self.m = (t * self.sigma - eta).clip(0, 1)
        self.curvatures = 2 * self.strength / (eta + self.m)
        self.value = float(self.curvatures @ sigma**2 / 2)
        self.gradient = self.U * (self.curvatures * sigma) @ self.Vt

    def compute_fenchel_gap(self, Z: Array) -> float:
        """Return penalty(W) + conjugate(Z) − ⟨W, Z⟩, which is zero only if Z is the gradient."""
        squares = np.linalg.svdvals(Z) ** 2
        conjugate = (self.eta * squares.sum() + squares[: self.k].sum()) / (4 * self.strength)
        return max(float(self.value + conjugate - np.vdot(self.W, Z)), 0.0)

    def build_matrix(self) -> Array:
        """Return M. Any trace left by W's column space is divided equally over its orthogonal complement."""
        task_count, rank = self.U.shape
        remainder = (self.k - self.m.sum()) / (task_count - rank) if task_count > rank else 0.0
        return self.U * (self.m - remainder) @ self.U.T + remainder * np.eye(task_count)

    def apply_hessian(self, D: Array, damping: float = 0.0) -> Array:
        """Return the derivative of the gradient along D, by the rule for functions of singular values.

        The Hessian is singular. `damping` adds that fraction of `curvatures` within W's singular subspaces.
        """
        direct, transposed, coupling = self._second_derivatives
        curvatures = self.curvatures
        left = self.U.T @ D
        E = left @ self.Vt.T
        inner = direct * E + transposed * E.T + np.diag(coupling * (coupling @ E.diagonal()))
        inner += damping * np.minimum.outer(curvatures, curvatures) * E
        return D @ self.Vt.T * curvatures @ self.Vt + self.U @ (curvatures[:, None] * left + inner @ self.Vt)

    @cached_property
    def _second_derivatives(self) -> tuple[Array, Array, Array]:
        """The Hessian's factors on E = UᵀDV and on Eᵀ, and the vector of its rank-one term on diag E."""
        sigma = self.sigma
        is_interior = (self.m > 0) & (self.m < 1)
        slopes = self.curvatures * sigma
        diagonal = self.curvatures * ~is_interior
        gaps = sigma[:, None] - sigma
        symmetric = np.minimum.outer(diagonal, diagonal)
        np.divide(slopes[:, None] - slopes, gaps, out=symmetric, where=abs(gaps) > 1e-8 * sigma)
        skew = (slopes[:, None] + slopes) / (sigma[:, None] + sigma)
        # Singular values with an interior m have a common slope, proportional to their sum.
        coupling = is_interior * np.sqrt(2 * self.strength / ((self.m + self.eta) @ is_interior or 1.0))
        direct = (symmetric + skew) / 2 - np.add.outer(self.curvatures, self.curvatures)
        return direct, (symmetric - skew) / 2, coupling
