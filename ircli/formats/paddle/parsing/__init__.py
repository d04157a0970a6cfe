"""Paddle's two forms, as records."""
