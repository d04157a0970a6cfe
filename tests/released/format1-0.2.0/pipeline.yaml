description: From a whole program and its plan to the program of each rank.
passes:
  # The meaning: what one device computes. `place`, `recompute` and `zero` change no result.
  - functionalize
  - place
  - precision
  - backward
  - recompute
  - zero
  - optimizer
  - cse
  # Once, for all ranks.
  - propagate
  - partition
  - lower-reshards
  - rematerialize
  - route-experts
  - schedule
  - overlap
  # Per rank.
  - remove-other-rank-ops
  - merge-inputs
  - to-local
  - remove-useless-comm
  - dce
