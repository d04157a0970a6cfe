"""Plans: how to distribute a program without editing it."""
