# Copy this file to .github/workflows/ in a checkout of fvbench.
# The job fails when steering got worse than the committed baseline. fvbench itself adds the
# leaderboard to the run's summary page.
name: Function vector leaderboard

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  leaderboard:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - name: Keep downloaded models between runs
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('bench/**/*.toml') }}
      - name: Install fvbench
        run: pip install .
      - name: Run the benchmark against the baseline
        run: pytest bench/ --fv-profile smoke --fv-baseline reports/smoke-baseline.json
      - name: Keep the reports, also after a regression
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: fvbench-reports
          path: reports/
