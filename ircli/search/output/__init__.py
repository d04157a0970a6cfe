"""The forms in which the plans that were found are shown."""
