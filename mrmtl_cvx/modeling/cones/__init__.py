"""Cone programs: CVXPY expressions compiled to matrices, and the projections onto their cones."""
