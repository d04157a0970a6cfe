"""`ircli inspect`: what a plan's author needs to know of a program."""
