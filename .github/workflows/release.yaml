# Pushing a tag such as v1.2.3 publishes the image and the chart to the registry of the repository's owner.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+", "v[0-9]+.[0-9]+.[0-9]+-*"]

permissions:
  contents: read
  packages: write

jobs:
  publish:
    runs-on: ubuntu-latest
    env:
      # For a registry other than GitHub's, set these two variables and the secret REGISTRY_PASSWORD.
      REGISTRY: ${{ vars.REGISTRY || format('ghcr.io/{0}', github.repository_owner) }}
      REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3

      - name: Name the release
        run: |
          {
            echo "VERSION=${GITHUB_REF_NAME#v}"
            echo "PLACE=${REGISTRY,,}"
          } >> "$GITHUB_ENV"

      - name: Log in
        env:
          # GitHub's own token goes to no other registry.
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || (startsWith(env.REGISTRY, 'ghcr.io/') && github.token) || '' }}
        run: |
          docker login "${PLACE%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$PASSWORD"
          helm registry login "${PLACE%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$PASSWORD"

      - name: Try the image as the chart runs it
        run: |
          docker buildx build --load --tag trial .
          docker run --detach --name trial --read-only --tmpfs /tmp --cap-drop ALL --publish 127.0.0.1:9090:9090 trial
          curl --fail --retry 30 --retry-delay 1 --retry-all-errors http://127.0.0.1:9090/readyz
          docker stop trial
          test "$(docker wait trial)" = 0

      - name: Publish the image
        run: docker buildx build --platform linux/amd64,linux/arm64 --push --tag "$PLACE/llm-extproc:$VERSION" .

      - name: Publish the chart, with that image as its default
        run: |
          scripts/package-chart "$PLACE/llm-extproc" "$VERSION" dist
          helm push "dist/llm-extproc-$VERSION.tgz" "oci://$PLACE/charts"
