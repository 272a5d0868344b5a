"""Computes metrics from detections. It does not import torch, so that a report needs none."""
