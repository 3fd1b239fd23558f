# Builds the worker image when what it is made from changes. Only a release publishes it.
name: Worker image

on:
  push:
    branches: [main]
    paths: [Dockerfile.worker, .dockerignore, requirements/gpu.txt, scripts/**, .github/**]
  pull_request:
    paths: [Dockerfile.worker, .dockerignore, requirements/gpu.txt, scripts/**, .github/**]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: docker run --rm --interactive hadolint/hadolint <Dockerfile.worker
      - run: docker run --rm --volume "$PWD:/repo" --workdir /repo rhysd/actionlint
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --constraint requirements/dev.txt hatchling
      - run: python scripts/release.py build
      - uses: ./.github/actions/build-image
        with:
          channel: stable
          image: flash-worker:test
