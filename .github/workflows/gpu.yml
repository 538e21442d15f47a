# No pull request starts this. To try one from a fork, read it and then give its commit below.
name: GPU

on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      commit:
        description: The full hash of a commit that you have read (default is the branch's last)

permissions:
  contents: read

jobs:
  plan:
    # The runners that this repository has, such as "h100 mi355x".
    if: vars.GPU_RUNNERS != ''
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      rows: ${{ steps.rows.outputs.rows }}
    steps:
      - uses: actions/checkout@v4
      - id: rows
        env:
          RUNNERS: ${{ vars.GPU_RUNNERS }}
        run: |
          rows=$(jq -c 'map(select(.runner | inside(env.RUNNERS)))' ci/matrix.json)
          echo "rows=$rows" >> "$GITHUB_OUTPUT"

  tests:
    needs: plan
    name: ${{ matrix.runner }}, TE ${{ matrix.te }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.rows) }}
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    timeout-minutes: 180 # with the pull; the matrix limits the tests
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ inputs.commit }}
          persist-credentials: false
      - run: ci/${{ matrix.runner }}.sh ${{ matrix.image }}
        env:
          MINUTES: ${{ matrix.minutes }}
          NGC_REGISTRY: ${{ vars.NGC_REGISTRY }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: reports-${{ matrix.runner }}-${{ strategy.job-index }}
          path: reports
