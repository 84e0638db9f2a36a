"""How tasks differ, estimated by empirical Bayes."""
