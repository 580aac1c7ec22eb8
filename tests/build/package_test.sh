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
export LD_LIBRARY_PATH="${library%/*}"
"$work/forward" | grep -Fx 'out[3] = 4 25'

# The docs' snippets: blocks_of LANGUAGE PAGE.
blocks_of() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/p" "$source/docs/$2" | grep -v '^```'; }

blocks_of c c-api.md | cc -std=c99 "${strict[@]}" -x c -c - "${flags[@]}" -o "$work/snippet.o"
blocks_of cpp c-api.md | c++ -std=c++20 -x c++ - "${flags[@]}" -o "$work/snippet"
"$work/snippet"

mkdir "$work/project"
cp "$source/examples/forward.c" "$work/project/my_program.c"
{
  echo 'cmake_minimum_required(VERSION 3.16)'
  echo 'project(mine C)'
  blocks_of cmake building.md
} >"$work/project/CMakeLists.txt"
"$cmake" -S "$work/project" -B "$work/project/build" -DCMAKE_PREFIX_PATH="$work/prefix"
"$cmake" --build "$work/project/build"

# The commands are sized for a GPU, so each is taken only as far as choosing its kernel or its cases.
regard() {
  case $1 in
    bench) "$work/prefix/bin/regard" explain "${@:2}" ;;
    check) "$work/prefix/bin/regard" "$@" --list ;;
    *) "$work/prefix/bin/regard" "$@" ;;
  esac >/dev/null
}
commands=$(blocks_of sh cli.md | grep -o 'regard .*')
eval "$commands"
