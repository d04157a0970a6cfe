"""The global tensors of a run: given or seeded, sharded, and put together again."""
