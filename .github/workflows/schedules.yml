# Tracks the modelled quality of schedules. It needs no GPU. docs/guides/ci.md says how to adapt it.
name: schedules

on: [push, pull_request]

permissions:
  contents: read

jobs:
  report:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install .
      - name: Solve
        run: |
          mkdir solved
          for collective in allreduce allgather; do
            synth solve dgx1 $collective --gpus 0,1,3,4,5 --size 1MiB:1GiB --time-limit 30 --jobs 2 -o solved/$collective.json
          done
      - name: Compare with the baseline
        run: synth report solved --baseline benchmarks/baseline.json -o report.html -o report.md -o baseline.json
      - name: Summarise
        if: always()
        run: cat report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: report
          path: |
            report.html
            baseline.json
