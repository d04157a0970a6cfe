"""The parts of the pass `overlap`."""
