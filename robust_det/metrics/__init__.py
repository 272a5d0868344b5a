"""From detections to figures. NumPy alone, so that a report needs no torch."""
