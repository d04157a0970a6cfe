# Copy this to .github/workflows/ircli.yml, and set the repository variable IRCLI_GIT_URL to where ircli is cloned from.
name: ircli
on: pull_request
permissions:
  contents: read
env:
  PROG: llama.yaml
  SCRIPT: train.py

jobs:
  review:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/checkout@v7
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: .base
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - name: Install
        run: pip install "git+$URL"
        env:
          URL: ${{ vars.IRCLI_GIT_URL }}

      # Findings show as annotations on the lines that cause them.
      - name: Verify
        run: ircli verify "$PROG" --junit verify.xml

      - name: Compare with the base
        if: ${{ !cancelled() }}
        run: |
          baseline=()
          if [ -e ".base/$PROG" ]; then  # a new program has nothing to be compared with
            (cd .base && ircli report "$PROG" --json -q --no-github) > base.json
            baseline=(--baseline base.json --max-increase 5%)
          fi
          status=0
          ircli report "$PROG" "${baseline[@]}" --max-memory 79GiB --markdown comment.md --junit report.xml || status=$?
          if [ -e comment.md ]; then cat comment.md >> "$GITHUB_STEP_SUMMARY"; fi
          exit $status

      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: ircli
          path: |
            verify.xml
            report.xml
            comment.md

  # For a training script. Install what it imports too, and give it the arguments of a small model.
  script:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - name: Install
        run: pip install torch "git+$URL"
        env:
          URL: ${{ vars.IRCLI_GIT_URL }}
      - name: Check
        run: ircli check --world 4 --steps 2 "$SCRIPT"
