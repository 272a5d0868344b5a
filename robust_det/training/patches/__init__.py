"""Trains a universal patch."""
