"""The search for the best plan of a model on a cluster. docs/search.md says how it goes about that."""
