"""Hugging Face's detectors."""
