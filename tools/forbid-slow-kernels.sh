#!/usr/bin/env bash
# Runs a compiler, and fails where ptxas says that it gave up speed, which by itself it only mentions.
output=$("$@" 2>&1)
status=$?
[[ -z $output ]] || echo "$output" >&2
[[ $output != *"Potential Performance Loss"* ]] || status=1
exit $status
