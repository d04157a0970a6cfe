"""One form for both sides, so that a rank's op may match one of the whole program that is written otherwise."""
