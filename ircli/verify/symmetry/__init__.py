"""Follows a class of ranks, or all micro-batches, as one, with symbols for what differs."""
