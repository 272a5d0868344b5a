"""The run folder: its format, its identity, and the processes that share it."""
