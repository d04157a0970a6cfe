"""YAML and JSON as plain data that remembers its lines."""
