# A tag such as v1.2.3 publishes both images and the chart, once all of CI has passed for it.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

env:
  TAG: ${{ github.ref_name }}
  REGISTRY: ghcr.io/${{ github.repository_owner }}

jobs:
  version:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: .ci/release check "$TAG" "$REGISTRY"

  ci:
    needs: version
    uses: ./.github/workflows/ci.yaml

  image:
    needs: ci
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        part: [operator, engine]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for the engine's layers
        if: matrix.part == 'engine'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
        env:
          TOKEN: ${{ github.token }}
      - run: .ci/release ${{ matrix.part }} "$TAG" "$REGISTRY"
        env:
          SOURCE_URL: ${{ github.server_url }}/${{ github.repository }}

  # It comes last, so that no published chart names an image that is missing.
  chart:
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
        env:
          TOKEN: ${{ github.token }}
      - run: .ci/release chart "$TAG" "$REGISTRY"
      - run: gh release create "$TAG" dist/*.tgz crds/*.yaml --verify-tag --generate-notes --prerelease="$CANDIDATE"
        env:
          GH_TOKEN: ${{ github.token }}
          CANDIDATE: ${{ contains(github.ref_name, '-') }}
