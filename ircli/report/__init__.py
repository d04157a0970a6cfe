"""What partitioning did (`partition`), what rank programs cost (`cost`), and how two programs differ (`diff`).

`inspect` is what a plan's author needs to know of a program.
Nothing here runs a program. Import the module that you need: each command pays only for its own.
"""
