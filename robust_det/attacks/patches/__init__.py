"""Patch attacks, and how a patch is pasted."""
