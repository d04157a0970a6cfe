"""Lowerings that the readers have in common: plain functions on `Sym`, a module per family. They declare no op.

A reader checks and converts its framework's arguments. Where frameworks differ, a parameter says how.
"""
