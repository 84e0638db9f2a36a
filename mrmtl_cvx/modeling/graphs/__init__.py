"""Graphs on the tasks: their storage, priors, edges and bounds."""
