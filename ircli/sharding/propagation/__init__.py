"""Chooses a layout for every value."""
