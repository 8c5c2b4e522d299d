# A maintainer puts the label sweep:tiny, sweep:level1 or sweep:level2 on a pull request. That suite then runs on the
# commit that was labelled, with a read-only token and no secrets. A later push needs the label anew.
name: sweep

on:
  pull_request:
    types: [labeled]

permissions:
  contents: read

jobs:
  request:
    if: startsWith(github.event.label.name, 'sweep:')
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      suite: ${{ steps.suite.outputs.name }}
    steps:
      - name: Check that a maintainer asked  # the triage role may set labels too
        env:
          GH_TOKEN: ${{ github.token }}
          SENDER: ${{ github.event.sender.login }}
        run: |
          permission=$(gh api "repos/$GITHUB_REPOSITORY/collaborators/$SENDER/permission" --jq .permission)
          case "$permission" in
            admin | write) ;;
            *) echo "Only someone with write access can start a sweep." >&2; exit 1 ;;
          esac
      - name: Name the suite
        id: suite
        env:
          LABEL: ${{ github.event.label.name }}
        run: |
          case "$LABEL" in
            sweep:tiny | sweep:level1 | sweep:level2) echo "name=${LABEL#sweep:}" >> "$GITHUB_OUTPUT" ;;
            *) echo "The label must be sweep:tiny, sweep:level1 or sweep:level2." >&2; exit 1 ;;
          esac

  sweep:
    needs: request
    runs-on: ${{ needs.request.outputs.suite == 'tiny' && 'ubuntu-latest' || fromJSON('["self-hosted", "gpu"]') }}
    timeout-minutes: 1440
    env:
      SUITE: ${{ needs.request.outputs.suite }}
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          python -m venv .venv
          .venv/bin/pip install --constraint constraints.txt torch
          .venv/bin/pip install --constraint constraints.txt ".[deepspeed,report]"
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Prepare the inputs
        run: |
          flags=(--dataset cornell-movie-review-data/rotten_tomatoes)
          if [ "$SUITE" = tiny ]; then flags+=(--tiny); fi
          python examples/sweeps/prepare.py "${flags[@]}"
      - name: Run the suite
        run: coati sweep "examples/sweeps/$SUITE.yaml" --save_path runs/sweep
      - name: Attach the report
        if: ${{ !cancelled() }}
        id: report
        uses: actions/upload-artifact@v4
        with:
          name: report-${{ env.SUITE }}
          path: |
            runs/sweep/report.html
            runs/sweep/logs
      - name: Link to it
        if: ${{ !cancelled() && steps.report.outputs.artifact-url != '' }}
        env:
          URL: ${{ steps.report.outputs.artifact-url }}
        run: echo "[The report of $SUITE]($URL)" >> "$GITHUB_STEP_SUMMARY"
