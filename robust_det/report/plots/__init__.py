"""What Matplotlib draws: charts, pictures of detections, and printouts."""
