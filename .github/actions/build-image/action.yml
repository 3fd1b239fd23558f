name: Build the worker image
description: Builds Dockerfile.worker from the wheel in dist/, and tries it without a GPU.

inputs:
  channel:
    description: stable or dev
    required: true
  image:
    description: The name and tag to give it
    required: true

runs:
  using: composite
  steps:
    - name: Make room, since the image is larger than a runner's free disk
      shell: bash
      run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /usr/local/.ghcup /opt/ghc
    - shell: bash
      run: |
        docker build --file Dockerfile.worker --build-arg "CHANNEL=$CHANNEL" --tag "$IMAGE" .
        docker run --rm "$IMAGE" flash --version | grep "($CHANNEL)"
        docker run --rm "$IMAGE" flash doctor
        docker run --rm --user 0 "$IMAGE" printenv HOME | grep -x /home/flash
        docker run --rm "$IMAGE" python3 -c "import flash.remote.ray.job, gcsfs, s3fs, verl"
      env:
        CHANNEL: ${{ inputs.channel }}
        IMAGE: ${{ inputs.image }}
