// The kernels that are compiled for AMD GPUs, in the columns of ../instances.hpp. They are chosen to fit
// 64 KB of shared memory and RDNA3's 256 registers, and have not been tuned on hardware.
#pragma once

#include "backends/tile/instances.hpp"

// clang-format off
//        job    family   dim  dim_v piece rows columns waves resident blocks
#define REGARD_AMD_NARROW(X, type)                               \
  X(type, out,   plain,    64,  64,    0, 128,  64,     4,    1) \
  X(type, out,   plain,   128, 128,    0,  64,  64,     4,    1) \
  X(type, out,   general,  64,  64,    0,  64,  32,     4,    1) \
  X(type, out,   general, 128, 128,    0,  64,  32,     4,    1) \
  X(type, dq,    plain,    64,  64,    0,  64,  64,     4,    1) \
  X(type, dq,    plain,   128, 128,    0,  64,  32,     4,    1) \
  X(type, dq,    general,  64,  64,    0,  64,  32,     4,    1) \
  X(type, dq,    general, 128, 128,    0,  64,  32,     4,    1) \
  X(type, dkv,   plain,    64,  64,    0,  64,  32,     4,    1) \
  X(type, dkv,   plain,   128, 128,    0,  64,  32,     4,    1) \
  X(type, dkv,   general,  64,  64,    0,  64,  32,     4,    1) \
  X(type, dkv,   general, 128, 128,    0,  64,  32,     4,    1) \
  X(type, dbias, general,  64,  64,   64,  64,  32,     4,    1)

#define REGARD_AMD_WIDE(X, type)                                 \
  X(type, out,   general, 256, 256,  128,  64,  32,     4,    1) \
  X(type, dq,    general, 256, 256,  128,  64,  32,     4,    1) \
  X(type, dkv,   general, 128, 128,  128,  64,  32,     4,    1)

#define REGARD_AMD_FLOAT32(X, type)                              \
  X(type, out,   general, 128, 128,   64,  32,  16,     2,    1) \
  X(type, dq,    general, 128, 128,   64,  32,  16,     2,    1) \
  X(type, dkv,   general,  64,  64,   64,  32,  16,     2,    1) \
  X(type, dbias, general,  64,  64,   64,  64,  32,     4,    1)

#define REGARD_AMD_TANGENTS_OF(X, type, rows, columns, waves)       \
  X(type, tout,   general, 64,  64,   64, rows, columns, waves, 1) \
  X(type, tdq,    general, 64,  64,   64, rows, columns, waves, 1) \
  X(type, tdkv,   general, 64,  64,   64, rows, columns, waves, 1) \
  X(type, tdbias, general, 64,  64,   64, rows, columns, waves, 1)

#define REGARD_AMD_TANGENTS(X)                   \
  REGARD_AMD_TANGENTS_OF(X, float16, 64, 32, 4)  \
  REGARD_AMD_TANGENTS_OF(X, bfloat16, 64, 32, 4) \
  REGARD_AMD_TANGENTS_OF(X, float32, 16, 16, 1)

#define REGARD_AMD_INSTANCES(X)  \
  REGARD_AMD_TANGENTS(X)         \
  REGARD_AMD_NARROW(X, float16)  \
  REGARD_AMD_NARROW(X, bfloat16) \
  REGARD_AMD_WIDE(X, float16)    \
  REGARD_AMD_WIDE(X, bfloat16)   \
  REGARD_AMD_FLOAT32(X, float32) \
  REGARD_TILE_INTERPRETED(X)
// clang-format on
