# For a plugin's .github/workflows/. It expects plugin.yaml, and moecheck in requirements.txt.
name: MoE kernel

on: pull_request

permissions:
  contents: read

jobs:
  kernel:
    runs-on: self-hosted # with your device and vLLM
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - name: Install this plugin beside vLLM
        run: pip install .
      - name: Install moecheck apart, so that no pins meet
        run: |
          python -m venv "$RUNNER_TEMP/moecheck"
          "$RUNNER_TEMP/moecheck/bin/pip" install -r requirements.txt
          mkdir "$RUNNER_TEMP/bin" && ln -s "$RUNNER_TEMP/moecheck/bin/moecheck" "$RUNNER_TEMP/bin"
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      # It writes the step's summary and the annotations itself.
      - run: moecheck run plugin.yaml --no-baseline --out verdict
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: verdict
          path: verdict
