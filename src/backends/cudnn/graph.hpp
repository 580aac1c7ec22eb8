// cuDNN's attention graphs. Only graph.cpp sees cuDNN's front end, which is slow to compile.
#pragma once

#include <array>
#include <compare>
#include <optional>
#include <string>

#include "backends/backend.hpp"

namespace regard::cudnn {

// The tensors of a graph.
enum class Port : uint8_t {
  q,
  k,
  v,
  out,
  lse,
  bias,
  query_lengths,
  key_lengths,
  dout,
  dq,
  dk,
  dv,
  dbias,
  count
};

template <class T>
struct ByPort {
  std::array<T, static_cast<size_t>(Port::count)> all{};

  T& operator[](Port port) { return all[static_cast<size_t>(port)]; }
  const T& operator[](Port port) const { return all[static_cast<size_t>(port)]; }
  auto operator<=>(const ByPort&) const = default;
};

// A tensor's type, sizes and strides, over (batch, head, row, column).
struct TensorForm {
  DType dtype = DType::absent;
  std::array<int64_t, 4> sizes{};
  std::array<int64_t, 4> strides{};

  auto operator<=>(const TensorForm&) const = default;
};

enum class Causal : uint8_t { no, top_left, bottom_right };

// All that a graph depends on, and so the key of the cache.
struct GraphSpec {
  int device_index = 0;
  Operation operation = Operation::forward;
  Causal causal = Causal::no;
  bool deterministic = false;
  float scale = 1;
  ByPort<TensorForm> tensors;

  auto operator<=>(const GraphSpec&) const = default;
};

// cuDNN's reason, if it has no engine for the graph. This compiles no kernel.
std::optional<std::string> why_unsupported(const GraphSpec& spec);

// Whichever of these two is first called for a graph compiles its kernels.
size_t workspace_bytes(const GraphSpec& spec);
void execute(const GraphSpec& spec, const ByPort<void*>& addresses, void* workspace, void* stream);

}  // namespace regard::cudnn
