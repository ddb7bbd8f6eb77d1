#!/usr/bin/env bash
# Builds the image and a user's two-line image on top of it, and runs the demo and a preemption inside.
# It uses Docker if an engine answers. Otherwise, as root, buildah on a Debian base from debootstrap.
# BUILD_FLAGS holds further flags for the build, such as --build-arg or a mount for pip's settings.
set -euo pipefail
cd "$(dirname "$0")/.."
read -ra flags <<<"${BUILD_FLAGS:-}"

if ! docker info >/dev/null 2>&1 && [ -z "${HAS_OWN_MOUNTS:-}" ]; then
  HAS_OWN_MOUNTS=1 exec unshare --mount "$PWD/tests/image.sh"
fi

work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
mkdir "$work/user"
cp examples/quickstart.py "$work/user/train.py"
printf 'FROM localhost/outlast\nCOPY train.py .\n' >"$work/user/Dockerfile"

if [ -z "${HAS_OWN_MOUNTS:-}" ]; then
  build() { docker build "$@"; }
  inside() { docker run --rm --network none --shm-size 1g --entrypoint "$1" localhost/train "${@:2}"; }
  flags=(--build-arg BASE_IMAGE=debian:bookworm-slim "${flags[@]}")
else
  buildah() { command buildah --root "$work/root" --runroot "$work/run" --storage-driver vfs "$@"; }
  build() { buildah build --isolation chroot --pull-never --format docker "$@"; }
  inside() {
    container=${container:-$(buildah from --pull-never localhost/train)}
    buildah run --isolation chroot "$container" -- "$@"
  }
  debootstrap --variant=minbase --include=ca-certificates bookworm "$work/debian" >/dev/null
  base=$(buildah from scratch)
  buildah add --quiet "$base" "$work/debian" /
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin "$base"
  buildah commit --quiet --rm "$base" localhost/debian
  flags=(--build-arg BASE_IMAGE=localhost/debian "${flags[@]}")
fi

build "${flags[@]}" --tag localhost/outlast .
build --tag localhost/train "$work/user"

inside sh -c '[ "$(id -u)" = 10001 ] && ! touch /opt/outlast/bin/outlast 2>/dev/null'
inside python -c 'import importlib.util as u; assert u.find_spec("gcsfs") and u.find_spec("adlfs")'
inside python -c 'import ctypes; ctypes.CDLL("libibverbs.so.1"), ctypes.CDLL("libmlx5.so.1")'
inside outlast demo
inside sh -ec '
  outlast run --metrics-host 127.0.0.1 --metrics-port 0 train.py >/dev/null 2>log &
  until grep -q "\"checkpoint\"" log; do kill -0 $!; sleep 0.05; done
  kill -TERM $!
  wait $! || [ $? = 75 ]
  outlast status outlast-runs/train | grep preempted
  outlast report outlast-runs/train
'
echo "the image works"
