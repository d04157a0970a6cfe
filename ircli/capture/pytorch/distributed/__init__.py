"""Stands in for `torch.distributed`'s backends: records each call, and moves its data through the ircli process."""
