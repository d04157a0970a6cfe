"""`ircli report`: costs and budgets, for the terminal and as a page."""
