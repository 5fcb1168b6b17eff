# GitHub Actions for a backend's repository: four shards, and a gate on their merged report.
# Copy it to .github/workflows/, set the repository variable OPREG_SOURCE to the URL from which pip
# installs opreg, and make `gate` a required check. To fail only on what gets worse, commit the
# report's conformance.json as baseline.json.
name: conformance
on: [push, pull_request]
permissions:
  contents: read
env:
  BACKEND: mydevice
  SHARDS: 4
  OPREG_SOURCE: ${{ vars.OPREG_SOURCE }}

jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    env:
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install "$OPREG_SOURCE" .
      - name: Check
        continue-on-error: true  # The gate decides, and fails if a shard leaves no report.
        run: |
          opreg conformance --backend "$BACKEND" --shard "$SHARD/$SHARDS" --json "reports/$SHARD.json"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: conformance-${{ matrix.shard }}
          path: reports/

  gate:
    needs: shard
    if: ${{ always() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          pattern: conformance-*
          merge-multiple: true
          path: reports
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install "$OPREG_SOURCE"
      - name: Gate
        run: |
          if [ -f baseline.json ]; then baseline=--baseline=baseline.json; fi
          opreg conformance merge reports/*.json ${baseline:-} \
            --json conformance.json --junit junit.xml --html report.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: |
            conformance.json
            junit.xml
            report.html
