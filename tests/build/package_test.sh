#!/usr/bin/env bash
# Installs a build, and uses it as another project would. Usage: package_test.sh CMAKE SOURCE_DIR BUILD_DIR
set -euxo pipefail
cmake=$1 source=$2 build=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export REGARD_BACKEND=reference  # the one that every build has

"$cmake" --install "$build" --prefix "$work/prefix"
library=$(find "$work/prefix" -name libregard.so)

# It exports the header's functions and nothing else, and loads with no GPU software installed.
diff <(nm -D --defined-only --format=just-symbols "$library" | sort) \
  <(grep '^REGARD_API' "$source/include/regard/regard.h" | grep -oP 'regard_\w+(?=\()' | sort)
if readelf --dynamic "$library" | grep -E 'NEEDED.*(libcu|libnv|hip)'; then exit 1; fi

"$cmake" -S "$source/examples" -B "$work/examples" -DCMAKE_PREFIX_PATH="$work/prefix"
"$cmake" --build "$work/examples"
"$work/examples/forward" | grep -Fx 'out[3] = 4 25'
"$work/examples/learn_bias"

read -ra flags < <(PKG_CONFIG_PATH="${library%/*}/pkgconfig" pkg-config --cflags --libs regard)
strict=(-Wall -Wextra -Wpedantic -Werror)
cc -std=c99 "${strict[@]}" "$source/examples/forward.c" "${flags[@]}" -o "$work/forward"
c++ -std=c++17 "${strict[@]}" "$source/examples/learn_bias.cpp" "${flags[@]}" -o "$work/learn_bias"
LD_LIBRARY_PATH="${library%/*}" "$work/forward" | grep -Fx 'out[3] = 4 25'
