"""The report of `ircli partition`: what each pass did, and what each rank is left with."""
