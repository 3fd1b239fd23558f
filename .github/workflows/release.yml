# A version tag publishes the stable channel, and a push to dev the dev channel.
# Both are in this file because trusted publishing cannot be done from a reusable workflow.
name: Release

on:
  push:
    branches: [dev]
    tags: ["v*"]

permissions: {}

concurrency:
  group: release-${{ github.ref }}

jobs:
  test:
    uses: ./.github/workflows/ci.yml
    permissions:
      contents: read

  build:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
    env:
      CHANNEL: ${{ github.ref_type == 'tag' && 'stable' || 'dev' }}
    outputs:
      channel: ${{ env.CHANNEL }}
      image: ${{ steps.build.outputs[format('{0}-image', env.CHANNEL)] }}
      publish: ${{ env.CHANNEL == 'stable' || steps.index.outputs.is-new == 'true' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --constraint requirements/dev.txt hatchling
      - id: build
        run: python scripts/release.py build --tag "$TAG" --image "$IMAGE" >>"$GITHUB_OUTPUT"
        env:
          TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}
          IMAGE: ${{ vars.WORKER_IMAGE }}
      - id: index
        if: env.CHANNEL == 'dev'
        run: python scripts/release.py is-new flash-posttrain-dev >>"$GITHUB_OUTPUT"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error

  # Before the package, which names this image as its default.
  image:
    needs: [test, build]
    if: needs.build.outputs.publish == 'true'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    env:
      IMAGE: ${{ needs.build.outputs.image }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: ./.github/actions/build-image
        with:
          channel: ${{ needs.build.outputs.channel }}
          image: ${{ needs.build.outputs.image }}
      - if: vars.WORKER_IMAGE != ''
        run: |
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$IMAGE"
        env:
          TOKEN: ${{ github.token }}

  publish:
    needs: [build, image]
    runs-on: ubuntu-latest
    timeout-minutes: 10
    environment: ${{ needs.build.outputs.channel }}
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: dist/${{ needs.build.outputs.channel }}
          # The index's listing can lag behind a publication.
          skip-existing: ${{ needs.build.outputs.channel == 'dev' }}

  announce:
    needs: publish
    if: github.ref_type == 'tag'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: >-
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
          dist/stable/* requirements/base.txt requirements/gpu.txt
        env:
          GH_TOKEN: ${{ github.token }}
