name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  # noxfile.py defines CI: one job for each session with the tag `ci`, run by .ci/run.
  sessions:
    runs-on: ubuntu-24.04
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pip install nox
      - id: list
        run: |
          names=$(nox --list --json --tags ci | jq --compact-output 'map(.session)')
          echo "names=$names" >> "$GITHUB_OUTPUT"

  ci:
    needs: sessions
    name: ${{ matrix.session }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.sessions.outputs.names) }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - name: Allow user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Remove the Docker packages that conflict with the distribution's
        run: sudo apt-get remove --yes docker-ce docker-ce-cli containerd.io
      - name: Let the tests that run as `nobody` read the checkout
        run: chmod o+x "$HOME"
      - run: sudo env "PATH=$PATH" "PYTHON=$(command -v python3)" .ci/run "$SESSION"
        env:
          SESSION: ${{ matrix.session }}

  # Other versions of Python, pytest and the SDKs, as an ordinary user.
  versions:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.13", select: --sessions tests }
          - { python: "3.11", select: --sessions oldest_pytest }
          - { python: "3.13", select: --sessions newest_pytest }
          - { python: "3.11", select: --tags standin }
          - { python: "3.13", select: --sessions detectors }
    env:
      PYTEST_SANDBOX_TEST_IMAGE: python:${{ matrix.python }}-slim
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - name: Allow user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: docker pull "$PYTEST_SANDBOX_TEST_IMAGE"
      - run: pip install nox
      - run: nox ${{ matrix.select }}

  macos:
    runs-on: macos-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: pip install '.[nox]'
      - run: pytest-sandbox doctor --provider native --start
      - run: nox --sessions 'sandbox(native)'
      - run: >-
          nox --sessions tests --
          tests/detection tests/routing tests/providers/native/test_seatbelt.py

  windows:
    runs-on: windows-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: pip install nox
      - run: nox --sessions windows

  plan:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: pip install .
      - id: plan
        run: |
          matrix=$(pytest-sandbox matrix --provider native,docker --simulate e2b,aws)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  sandbox:
    needs: plan
    name: ${{ matrix.session }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - name: Allow user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: pip install '.[nox]'
      - run: nox --sessions "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.job }}
          path: sandbox-reports/*.json

  report:
    needs: [plan, sandbox]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: pip install .
      - uses: actions/download-artifact@v8
        with:
          pattern: report-*
          path: sandbox-reports
      - run: >-
          pytest-sandbox matrix --merge sandbox-reports --expect "$MATRIX"
          --report summary.md --report index.html --report merged.json
        env:
          MATRIX: ${{ needs.plan.outputs.matrix }}
      - run: cat summary.md >> "$GITHUB_STEP_SUMMARY"
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: merged-report
          path: |
            index.html
            merged.json
