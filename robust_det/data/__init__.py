"""A reader for each label format, and for folders of unlabelled images."""

from robust_det.data.coco import read_coco
from robust_det.data.dataset import Dataset, Sample
from robust_det.data.discover import as_dataset, load_dataset, read_folder
from robust_det.data.labels import ClassMatch, match_classes
from robust_det.data.table import read_csv
from robust_det.data.truth import truth_document
from robust_det.data.voc import read_voc
from robust_det.data.yolo import read_yolo

__all__ = ["ClassMatch", "Dataset", "Sample", "as_dataset", "load_dataset", "match_classes"]
__all__ += ["read_coco", "read_csv", "read_folder", "read_voc", "read_yolo", "truth_document"]
