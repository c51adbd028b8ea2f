#!/usr/bin/env bash
# sanitize.sh [COUNT] [TOOL...]: runs about COUNT cases of each kernel list, and the small ResNet, on the card
# under each of compute-sanitizer's tools, JOBS at a time. PYTHON and SANITIZER name the programs.
set -euo pipefail
cd "$(dirname "$0")/../.."
count=${1:-8} tools=("${@:2}")
[ ${#tools[@]} -gt 0 ] || tools=(memcheck racecheck)
export PYTHON=${PYTHON:-.venv/bin/python} SANITIZER=${SANITIZER:-compute-sanitizer} OMP_NUM_THREADS=1

# Each is a pattern for the names of quick tests.
lists=(
  'test_emulator_resnet.*saved_and_loaded' test_general_kernels
  'test_hopper_kernels.*\['{fp16,bf16,tf32,fp32,int8,fp8}-
  'test_hopper_kernels.*-'{patches,stem,bottleneck,two_classes} 'test_hopper_kernels.*-stem_in_'{patch,strided}
  'test_ampere_kernels.*_'{product\\[,attention,batched}
  test_skinny test_depthwise 'test_depthwise.*\[gated|test_a_shuffled_half'
  'test_attention\.py::test_(spellings|tactics)' test_attention_norms
  test_gates test_group_norm test_convnet_copies test_windows
)

sample() {
  local all list names i
  all=$("$PYTHON" -m pytest -q --real-gpu -m "gpu and not slow" --collect-only \
    tests/test_{*_kernels,attention*,convnet_{copies,plans},depthwise,emulator_resnet,gates,group_norm,skinny,windows}.py) ||
    { echo "$all" >&2 && return 1; }
  for list in "${lists[@]}"; do
    mapfile -t names < <(grep :: <<<"$all" | grep -E "$list")
    [ ${#names[@]} -gt 0 ] || { echo "No test matches $list" >&2 && return 1; }
    for ((i = 0; i < ${#names[@]}; i += (${#names[@]} + count - 1) / count)); do echo "${names[i]}"; done
  done
}

# run_case TOOL CASE prints one line, and all the output unless the case ran and passed.
run_case() {
  local output
  if output=$("$SANITIZER" --tool "$1" --error-exitcode 1 --print-limit 20 \
    "$PYTHON" -m pytest -q --real-gpu --tb=short -p no:cacheprovider "$2" 2>&1) && [[ $output = *"1 passed"* ]]; then
    echo "ok     $1 $2 ($SECONDS s): ${output##*SUMMARY: }"
  else
    printf 'FAILED %s %s (%s s)\n%s\n' "$1" "$2" "$SECONDS" "$output"
    return 1
  fi
}
export -f run_case

cases=$(sample | awk '!seen[$0]++')
echo "$(wc -l <<<"$cases") cases under each of: ${tools[*]}"
for tool in "${tools[@]}"; do sed "s/^/$tool\n/" <<<"$cases"; done |
  xargs -d '\n' -n 2 -P "${JOBS:-$(nproc)}" bash -c 'run_case "$@"' run_case
