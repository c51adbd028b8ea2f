#!/usr/bin/env bash
# sanitize.sh [COUNT] [TOOL...]: runs about COUNT cases of each kernel list, and the small ResNet, on the card
# under each of compute-sanitizer's tools. PYTHON and SANITIZER name the programs.
set -euo pipefail
cd "$(dirname "$0")/../.."
count=${1:-8} tools=("${@:2}") status=0
[ ${#tools[@]} -gt 0 ] || tools=(memcheck racecheck)
pytest=("${PYTHON:-.venv/bin/python}" -m pytest -q --real-gpu -m "gpu and not slow")

cases=(tests/test_emulator_resnet.py::test_resnet_is_built_saved_and_loaded)
for list in tests/test_*_kernels.py tests/test_depthwise.py tests/test_attention*.py; do
  mapfile -t all < <("${pytest[@]}" --collect-only "$list" | grep ::)
  for ((i = 0; i < ${#all[@]}; i += (${#all[@]} + count - 1) / count)); do cases+=("${all[i]}"); done
done

for tool in "${tools[@]}"; do
  "${SANITIZER:-compute-sanitizer}" --tool "$tool" --error-exitcode 1 --print-limit 20 \
    "${pytest[@]}" "${cases[@]}" || status=1
done
exit $status
