// Which kernels a call runs.
#pragma once

#include <span>

#include "backends/backend.hpp"
#include "backends/tile/instances.hpp"

namespace regard::tile {

// Null where the call does not need it. `keys` writes dv too, unless there is a kernel for `values`.
struct Selection {
  const Instance* out = nullptr;
  const Instance* queries = nullptr;
  const Instance* keys = nullptr;
  const Instance* values = nullptr;
  const Instance* bias = nullptr;

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Instance* instance : {out, queries, keys, values, bias}) {
      if (instance != nullptr) visit(*instance);
    }
  }
};

Selection select_kernels(const Call& call, std::span<const Instance> instances, int shared_bytes);

}  // namespace regard::tile
