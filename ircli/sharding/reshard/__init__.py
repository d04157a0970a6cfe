"""Takes a value from one layout to another."""
