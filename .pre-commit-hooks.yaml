- id: ircli-verify
  name: ircli verify
  description: Proves that a program's rank programs cannot hang, and compute what one device would.
  entry: ircli verify --quiet
  language: python
  pass_filenames: false  # a program and its plan belong together, so `args` names them
  files: \.(ya?ml|ir|pir|mlir|pt2|json)(\.gz)?$
- id: ircli-check
  name: ircli check
  description: Checks that a training script cannot hang on several ranks, and computes what it does on one.
  entry: ircli check --quiet
  language: system  # the script needs the project's own environment, with ircli in it
  pass_filenames: false
  types: [python]
