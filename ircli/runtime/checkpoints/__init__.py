"""What a run loads and saves."""
