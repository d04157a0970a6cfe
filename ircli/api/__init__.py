"""What the commands do, as functions. `ircli` exports them."""
