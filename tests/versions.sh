#!/usr/bin/env bash
# Runs the core recovery tests on other versions, each given as PYTHON/TORCH. "newest" leaves torch unpinned.
set -euo pipefail
cd "$(dirname "$0")/.."

TESTS=(tests/e2e/test_{same_bits,stored_runs,salvage,exchange,meshes,memory,guard,wrapped}.py tests/integration/test_trainer.py)
[ $# -gt 0 ] || set -- 3.12/2.11 3.13/newest

failed=()
for versions in "$@"; do
    python=${versions%/*} torch=${versions#*/}
    folder=.versions/python-$python-torch-$torch
    if [ ! -e "$folder/.installed" ]; then
        # From conda-forge, because a machine seldom has several versions of Python.
        micromamba create --quiet --yes --prefix "$PWD/$folder" --channel conda-forge "python=$python" pip
        [ "$torch" = newest ] && requirement=torch || requirement="torch==$torch.*"
        "$folder/bin/python" -m pip install --quiet "$requirement" -e '.[test]'
        touch "$folder/.installed"
    fi
    "$folder/bin/python" -c 'import platform, torch; print("Python", platform.python_version(), "torch", torch.__version__)'
    "$folder/bin/python" -m pytest -q -n 2 "${TESTS[@]}" || failed+=("$versions")
done
[ ${#failed[@]} -eq 0 ] || { echo "failed: ${failed[*]}" >&2; exit 1; }
