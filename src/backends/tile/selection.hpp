// Which kernels a call runs.
#pragma once

#include <span>

#include "backends/backend.hpp"
#include "backends/tile/instances.hpp"

namespace regard::tile {

// Null where the call does not need it. `keys` computes dk, and dv too if its job includes that.
struct Selection {
  const Instance* out = nullptr;
  const Instance* queries = nullptr;
  const Instance* keys = nullptr;
  const Instance* values = nullptr;
  const Instance* bias = nullptr;
  bool shares_dq = false;  // `keys` adds to dq too, in place of `queries`
  // Where this is not empty, each kernel is compiled with it on first use, in its instance's shape.
  std::string function_source;
  bool bare = false;

  std::string description() const;
};

// For people to read, such as "dqkv plain d128 128x64".
std::string describe(const Config& config);

// The features that a family of kernels supports.
Features features_of(Family family);

// Whether the `Family::plain` kernels can run the call.
bool is_plain(const Call& call);

// See `Config::bare`.
bool is_bare(const Call& call);

// Defines the kernel of that shape in `Family::compiled`, after the function's source.
std::string source_of(const Config& config, bool bare);

Selection select_kernels(const Call& call, std::span<const Instance> instances, Family needed,
                         int shared_bytes);

}  // namespace regard::tile
