"""A verdict for the terminal, for JUnit and for GitHub."""
