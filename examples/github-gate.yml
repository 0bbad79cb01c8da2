# For .github/workflows/. It expects moecheck in requirements.txt, and the recipe's baselines under baselines/.
name: MoE accuracy

on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest # or your GPU runner
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('moe.yaml') }}
      - run: pip install -r requirements.txt
      # It writes the step's summary and the annotations itself.
      - run: moecheck run moe.yaml --backend kernels/moe.py:forward --out verdict
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: verdict
          path: verdict
