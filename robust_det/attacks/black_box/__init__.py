"""Attacks that take no gradient of the scored model."""
