name: test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # Debian, for its Chromium
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update -qq && apt-get install -y -qq chromium
      - run: make setup
      - name: Fetch the case studies' data
        run: .venv/bin/python -c "import nddekit as nk; nk.datasets.download()"
      - run: make test
