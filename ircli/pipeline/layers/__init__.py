"""Runs passes on a short model, which lacks most of its like layers, and repeats what they make of the others."""
