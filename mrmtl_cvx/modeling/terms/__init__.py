"""The losses, penalties and constraints that an objective is made of."""
