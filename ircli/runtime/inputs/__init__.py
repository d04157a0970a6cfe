"""The global tensors of a run: given or seeded, cut into shards, and put together again."""
