"""The search for an estimator's hyperparameters."""
