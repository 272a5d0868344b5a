"""Readers for COCO, Pascal VOC and YOLO data sets, and for folders of unlabelled images."""

from robust_det.data.coco import read_coco
from robust_det.data.dataset import Dataset, Sample
from robust_det.data.discover import load_dataset, read_folder
from robust_det.data.voc import read_voc
from robust_det.data.yolo import read_yolo

__all__ = ["Dataset", "Sample", "load_dataset", "read_coco", "read_folder", "read_voc", "read_yolo"]
