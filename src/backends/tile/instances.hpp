// The kernels that are compiled. These lists drive both the build (kernels/) and the choice (selection.cpp).
// A call takes the first kernel for its job that covers it and fits in the device's shared memory, or else
// the last that is pieced. The columns are the members of `Config`.
#pragma once

#include <string_view>

#include "backends/tile/config.hpp"

// clang-format off
//        job    family   dim  dim_v piece rows columns waves resident across stages
#define REGARD_TILE_FORWARD_16(X, type)                       \
  X(type, out,   plain,    32,  32,    0, 128,  64,     4,    3) \
  X(type, out,   plain,    64,  64,    0, 128, 128,     4,    2) \
  X(type, out,   plain,    96,  96,    0, 128,  64,     4,    2) \
  X(type, out,   plain,   128, 128,    0, 128,  64,     4,    2) \
  X(type, out,   plain,   192, 192,    0,  64,  64,     4,    2) \
  X(type, out,   plain,   256, 256,    0,  64,  64,     4,    2) \
  X(type, out,   general,  64,  64,    0,  64,  64,     4,    3) \
  X(type, out,   general, 128, 128,    0,  64,  64,     4,    2) \
  X(type, out,   general, 256, 256,    0,  64,  32,     4,    2) \
  X(type, out,   general, 256, 256,  128,  64,  32,     4,    2)

#define REGARD_TILE_BACKWARD_16(X, type)                      \
  X(type, dq,    plain,    64,  64,    0, 128,  64,     4,    2) \
  X(type, dq,    plain,   128, 128,    0, 128,  32,     4,    2) \
  X(type, dq,    plain,   256, 256,    0, 128,  64,     8,    1) \
  X(type, dq,    general,  64,  64,    0,  64,  32,     4,    3) \
  X(type, dq,    general, 128, 128,    0,  64,  32,     4,    2) \
  X(type, dq,    general, 256, 256,    0,  64,  32,     4,    2) \
  X(type, dq,    general, 256, 256,  128,  64,  32,     4,    2) \
  X(type, dqkv,  plain,    32,  32,    0, 128,  64,     4,    2) \
  X(type, dqkv,  plain,    64,  64,    0, 128,  32,     4,    2) \
  X(type, dqkv,  plain,    96,  96,    0,  64,  64,     4,    2,     2,     1) \
  X(type, dqkv,  plain,   128, 128,    0, 128,  64,     8,    1,     2,     2) \
  X(type, dqkv,  plain,   128, 128,    0,  64,  64,     4,    2,     2,     1) \
  X(type, dqkv,  plain,   192, 192,    0,  64,  64,     8,    1,     2,     2) \
  X(type, dqkv,  plain,   256, 256,    0,  64,  64,     8,    1,     2,     1) \
  X(type, dqkv,  general,  64,  64,    0,  64,  32,     4,    3) \
  X(type, dqkv,  general, 128, 128,    0,  64,  32,     4,    2) \
  X(type, dk,    general, 256, 256,    0,  64,  32,     4,    2) \
  X(type, dv,    general, 256, 256,    0,  64,  32,     4,    2) \
  X(type, dkv,   general, 128, 128,  128,  64,  32,     4,    2) \
  X(type, dbias, general,  64,  64,   64,  64,  64,     4,    2)

#define REGARD_TILE_FLOAT32(X, type)                          \
  X(type, out,   plain,    64,  64,    0, 128,  32,     4,    2) \
  X(type, out,   general,  64,  64,    0, 128,  32,     4,    2) \
  X(type, out,   general, 128, 128,    0,  64,  32,     4,    2) \
  X(type, out,   general, 128, 128,   64,  64,  32,     4,    2) \
  X(type, dq,    general,  64,  64,    0,  64,  32,     4,    2) \
  X(type, dq,    general, 128, 128,   64,  64,  32,     4,    2) \
  X(type, dqkv,  plain,    64,  64,    0, 128,  64,     8,    1) \
  X(type, dqkv,  general,  64,  64,    0,  64,  32,     4,    2) \
  X(type, dqkv,  general, 128, 128,    0,  64,  16,     4,    1) \
  X(type, dkv,   general,  64,  64,   64,  64,  32,     4,    2) \
  X(type, dbias, general,  64,  64,   64,  64,  32,     4,    2)

#define REGARD_TILE_TANGENTS_16(X, type)                        \
  X(type, tout,   general,  64,  64,  64,  64,  64,     4,    2) \
  X(type, tout,   general, 128, 128, 128,  64,  32,     4,    2) \
  X(type, tdq,    general,  64,  64,  64,  64,  32,     4,    2) \
  X(type, tdq,    general, 128, 128, 128,  64,  32,     4,    2) \
  X(type, tdkv,   general,  64,  64,  64,  64,  32,     4,    2) \
  X(type, tdkv,   general, 128, 128, 128,  64,  32,     4,    2) \
  X(type, tdbias, general,  64,  64,  64,  64,  32,     4,    2)

#define REGARD_TILE_TANGENTS_32(X, type)                        \
  X(type, tout,   general,  64,  64,  64,  64,  16,     4,    2) \
  X(type, tdq,    general,  64,  64,  64,  64,  16,     4,    2) \
  X(type, tdkv,   general,  64,  64,  64,  32,  16,     2,    2) \
  X(type, tdbias, general,  64,  64,  64,  64,  16,     4,    2)

// For a score function where there is no compiler. They are small, since the interpreter takes the time.
#define REGARD_TILE_INTERPRETED_OF(X, type)                        \
  X(type, out,   interpreted,  64,  64,  64,  32,  16,     2,    2) \
  X(type, dq,    interpreted,  64,  64,  64,  32,  16,     2,    2) \
  X(type, dkv,   interpreted,  64,  64,  64,  32,  16,     2,    2) \
  X(type, dbias, interpreted,  64,  64,  64,  32,  16,     2,    2)

#define REGARD_TILE_INTERPRETED(X)        \
  REGARD_TILE_INTERPRETED_OF(X, float16)  \
  REGARD_TILE_INTERPRETED_OF(X, bfloat16) \
  REGARD_TILE_INTERPRETED_OF(X, float32)

#define REGARD_TILE_INSTANCES(X)         \
  REGARD_TILE_TANGENTS_16(X, float16)    \
  REGARD_TILE_TANGENTS_16(X, bfloat16)   \
  REGARD_TILE_TANGENTS_32(X, float32)    \
  REGARD_TILE_FORWARD_16(X, float16)     \
  REGARD_TILE_FORWARD_16(X, bfloat16)    \
  REGARD_TILE_BACKWARD_16(X, float16)    \
  REGARD_TILE_BACKWARD_16(X, bfloat16)   \
  REGARD_TILE_FLOAT32(X, float32)        \
  REGARD_TILE_INTERPRETED(X)
// clang-format on

#define REGARD_TILE_NAME(type, job, family, dim, dim_v, piece, rows, columns, ...) \
  tile_##job##_##type##_##family##_d##dim##_v##dim_v##_p##piece##_##rows##x##columns
#define REGARD_TILE_CONFIG(type, job, family, ...) \
  Config { DType::type, Job::job, Family::family, __VA_ARGS__ }

#define REGARD_TILE_QUOTE_EXPANDED(name) #name
#define REGARD_TILE_QUOTE(name) REGARD_TILE_QUOTE_EXPANDED(name)
// As the X of a list, gives the elements of an array of `Instance`.
#define REGARD_TILE_INSTANCE(...) \
  Instance{REGARD_TILE_QUOTE(REGARD_TILE_NAME(__VA_ARGS__)), REGARD_TILE_CONFIG(__VA_ARGS__)},

namespace regard::tile {

struct Instance {
  std::string_view name;
  Config config;
  int shared_bytes = static_cast<int>(SharedPlan(config).bytes);
};

}  // namespace regard::tile
