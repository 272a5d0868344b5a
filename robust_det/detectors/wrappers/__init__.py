"""Support for the user's code that runs before, around or after a detector."""
