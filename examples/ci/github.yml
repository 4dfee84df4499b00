# Copy to .github/workflows/, and put the owner of your copy of reprokit in place of OWNER.
name: torch.compile
on: [pull_request]

permissions:
  contents: read

jobs:
  reprokit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # bisecting needs the history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -r requirements.txt
      - uses: OWNER/reprokit@main
        with:
          target: tests/compile_model.py
          options: --backward
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: reprokit
          path: reprokit_out
