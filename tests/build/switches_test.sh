#!/usr/bin/env bash
# The build switches, with every optional toolchain hidden. Usage: switches_test.sh CMAKE SOURCE_DIR
set -euxo pipefail
cmake=$1 source=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

configure() {
  "$cmake" -S "$source" -B "$work" -DCMAKE_BUILD_TYPE=None -DCMAKE_CUDA_COMPILER=NOTFOUND \
    -DCMAKE_DISABLE_FIND_PACKAGE_{CUDAToolkit,OpenMP}=ON -DREGARD_{CPU,CUDNN,HOPPER,TILE_CUDA,TILE_HIP}=OFF "$@"
}

# Asking for a back end whose toolchain is missing fails at once, and says what to install.
for switch in CPU CUDNN HOPPER TILE_CUDA TILE_HIP; do
  if configure "-DREGARD_$switch=ON" -DREGARD_HIP_COMPILER="$work/none" &>"$work/log"; then exit 1; fi
  tr -s ' \n' ' ' <"$work/log" | grep "REGARD_$switch is on, but its toolchain is missing: install"
done

# Without ROCm, a clang that could compile for AMD GPUs is not asked to.
ROCM_PATH=$work configure -DREGARD_TILE_HIP=AUTO -UREGARD_HIP_COMPILER
grep -F 'REGARD_WITH_TILE_HIP=0' "$work/compile_commands.json" >/dev/null

# With every switch off, the reference is left, and explain tells why the others are not there.
configure
"$cmake" --build "$work" --target regard
cc "$source/examples/forward.c" -I"$source/include" -L"$work/src" -lregard -Wl,-rpath,"$work/src" -o "$work/forward"
REGARD_BACKEND=reference "$work/forward" | tee "$work/log"
grep -Fx 'out[3] = 4 25' "$work/log"
for backend in cpu decode hopper tile cudnn; do grep "^$backend: it is not built" "$work/log"; done
