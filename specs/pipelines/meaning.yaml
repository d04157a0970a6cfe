description: The one-device program that a program and its plan stand for.
passes:
  - functionalize
  - precision
  - backward
  - optimizer
  - unroll-manual
