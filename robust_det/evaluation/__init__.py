"""Runs attacks over a data set, stores each result, and turns the results into figures."""
