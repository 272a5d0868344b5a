"""Turns stored records into figures, self-checks, gates and comparisons, without torch."""
