"""The strict communication model: which ops meet, and when ranks hang. It moves no data."""
