#!/usr/bin/env bash
# Check a target; if it diverges, minify and bisect it. Exits as the check does. The inputs are those of action.yml.
set -uo pipefail

target=${INPUT_TARGET:?name the target}
output=${INPUT_OUTPUT:-reprokit_out}
base=${INPUT_BASE:-}
summary=${GITHUB_STEP_SUMMARY:-/dev/null}
outputs=${GITHUB_OUTPUT:-/dev/null}
read -r -d '' -a options <<<"${INPUT_OPTIONS:-}"
read -r -d '' -a arguments <<<"${INPUT_ARGUMENTS:-}"
[[ $target == -* ]] && target=./$target

reprokit() {
  python -m reprokit "$@" "$target" "${options[@]}" -- "${arguments[@]}"
}

field() {
  python -c 'import json, sys; print(json.load(sys.stdin).get(sys.argv[1]) or "")' "$1" <"$output/bisect.json"
}

mkdir -p -- "$output" || exit 125
reprokit check --junit="$output/junit.xml"
status=$?
echo "status=$status" >>"$outputs"
[[ $status == 1 ]] || exit "$status"

reprokit minify --output="$output" --force && cat -- "$output/issue.md" >>"$summary"

# The first push of a branch has a base of zeros.
if [[ $base =~ [^0] ]]; then
  reprokit bisect git --json --good="$base" --bad="${INPUT_HEAD:-HEAD}" --build="${INPUT_BUILD:-}" >"$output/bisect.json"
  { field markdown; field error; } | tee -- "$output/bisect.md" | tee -a -- "$summary"
  echo "culprit=$(field culprit)" >>"$outputs"
fi
exit 1
