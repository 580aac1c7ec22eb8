#!/usr/bin/env bash
# The compiler's wrapper passes on success and failure, and turns ptxas's remark into a failure.
set -euo pipefail
wrapper=$1
"$wrapper" echo "ptxas info : Used 168 registers" || exit 1
"$wrapper" false && exit 1
"$wrapper" echo "ptxas info : (C7514) Potential Performance Loss: wgmma instructions are serialized" && exit 1
exit 0
