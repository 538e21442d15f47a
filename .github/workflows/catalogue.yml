# Fails when a release is due, and leaves the change that adds it as an artifact.
name: Catalogue

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  due:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install -e ".[test]"
      - run: python -m tools.catalogue --due
      - if: failure()
        run: python -m tools.catalogue && git diff > catalogue.patch
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: catalogue-patch
          path: catalogue.patch
