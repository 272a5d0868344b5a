"""Adversarial training of detectors, and training of universal patches."""
