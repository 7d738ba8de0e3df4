# shellcheck shell=bash
# Times the stages of scripts/test, and counts their cases.

passed=0
skipped=0
failed=0
failures=()
timings=()
open_stage=

# count NAME PASSED FAILED SKIPPED
count() {
  passed=$((passed + $2)) failed=$((failed + $3)) skipped=$((skipped + $4))
  (($3 == 0)) || failures+=("[$1]")
}

close_stage() {
  [[ -z $open_stage ]] || timings+=("$(printf '%6d s  %s' $((SECONDS - stage_start)) "$open_stage")")
  open_stage=
}

# stage NAME COMMAND...: its time runs until the next stage starts.
stage() {
  close_stage
  open_stage=$1 stage_start=$SECONDS
  echo "== $1 (at $SECONDS s)"
  "${@:2}"
}

# check_stage NAME COMMAND...: the command counts as one case.
check_stage() {
  if stage "$@"; then count "$1" 1 0 0; else count "$1" 0 1 0; fi
}

occurrences() { { grep --text --only-matching --extended-regexp "$1" "$report" || true; } | wc --lines; }

# cases_stage NAME COMMAND...: the command writes its JUnit report to $report.
cases_stage() {
  local status=0 cases skips faults
  : >"$report"
  stage "$@" || status=$?
  cases=$(occurrences '<testcase ')
  skips=$(occurrences '<skipped\b|status="disabled"')
  faults=$(occurrences '<(failure|error)\b')
  count "$1" $((cases - skips - faults)) "$faults" "$skips"
  # The runner itself may crash, or find nothing to run.
  ((faults > 0 || (status == 0 && cases > 0))) || count "$1" 0 1 0
}

summarise() {
  local status=$?
  ((status == 0)) || count "${open_stage:-set-up}" 0 1 0
  rm -f "$report"
  close_stage
  printf '%s\n' "== times" "${timings[@]}"
  printf '%6d s  in all\n' "$SECONDS"
  ((failed == 0)) || echo "Failures in: ${failures[*]}"
  echo "$passed passed, $failed failed, $skipped skipped"
  exit $((failed > 0))
}

# run_stages COMMAND...: however the command ends, the times and the counts are printed last.
run_stages() {
  report=$(mktemp --suffix .xml)
  trap summarise EXIT
  trap 'exit 1' INT TERM
  "$@"
}
