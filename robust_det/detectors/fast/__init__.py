"""Faster layers for a frozen model. They compute the same function, and the gradient at the input alone."""
