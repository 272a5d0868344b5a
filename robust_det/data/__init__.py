"""Reads labelled data sets in the usual formats, and folders of unlabelled images."""

from robust_det.data.annotations import Sample
from robust_det.data.dataset import Dataset
from robust_det.data.discover import load_dataset, read_folder

__all__ = ["Dataset", "Sample", "load_dataset", "read_folder"]
