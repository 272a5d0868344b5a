"""The adapters that wrap a model's own, one for each concern. `building.py` puts them in order."""
