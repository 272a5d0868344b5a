"""Long jobs that optimise something over a data set."""
