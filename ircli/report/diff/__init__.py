"""`ircli diff`: how two programs, or two sets of rank programs, differ."""
