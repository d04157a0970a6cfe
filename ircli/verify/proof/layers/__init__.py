"""Follows one layer of each kind, and looks the others up. docs/proof.md has the argument."""
