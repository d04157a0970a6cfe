"""Facts about a program that change nothing in it."""
