# For .github/workflows/. The history lives on a branch of its own, which you make once:
#   git switch --orphan moecheck-history && git commit --allow-empty -m "Start" && git push origin HEAD
name: MoE nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: write

concurrency: moecheck-history

jobs:
  night:
    runs-on: self-hosted
    timeout-minutes: 600
    steps:
      - uses: actions/checkout@v5
      - uses: actions/checkout@v5
        with:
          ref: moecheck-history
          path: history
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - run: moecheck nightly nightly.yaml --history history --out night
        timeout-minutes: 570 # under the job's, so that what is done is kept
      - name: Keep the history
        if: ${{ !cancelled() }}
        working-directory: history
        run: |
          git add --all
          git -c user.name=moecheck -c user.email=moecheck@example.invalid commit --allow-empty -m "Add a night"
          git push
      - name: Draw the report
        if: ${{ !cancelled() }}
        run: |
          moecheck report history --out night/report.html --out night/report.md
          cat night/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: night
          path: night
