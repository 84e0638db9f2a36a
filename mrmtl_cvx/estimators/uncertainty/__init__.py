"""Prediction intervals and standard errors of a tuned model."""
