// A case as the C ABI sees it.
#pragma once

#include "conformance/tensor.hpp"

namespace regard::conformance {

// clang-format off
enum class Slot : uint8_t {
  q, k, v, mask, bias, slopes, sinks, lengths_q, lengths_kv, offsets_q, offsets_kv, ids_q, ids_kv,
  positions_q, positions_kv, page_table, rng_state, dout, dlse,
  out, lse, stats, dq, dk, dv, dbias, dsinks,
};
// clang-format on
inline constexpr size_t slot_count = static_cast<size_t>(Slot::dsinks) + 1;
inline constexpr std::array result_slots{Slot::out, Slot::lse, Slot::stats, Slot::dq,
                                         Slot::dk,  Slot::dv,  Slot::dbias, Slot::dsinks};

constexpr bool is_result(Slot slot) { return slot >= Slot::out; }
constexpr bool is_gradient(Slot slot) { return slot >= Slot::dq; }
const char* name_of_result(Slot slot);

template <class T>
struct BySlot {
  std::array<T, slot_count> items{};

  T& operator[](Slot slot) { return items[static_cast<size_t>(slot)]; }
  const T& operator[](Slot slot) const { return items[static_cast<size_t>(slot)]; }
};

BySlot<Geometry> lay_out(const Case& spec);

// Dropout's seed and offset, which use all 64 bits.
std::array<int64_t, 2> random_state_of(const Case& spec);

struct Arguments {
  regard_problem problem{};
  regard_outputs outputs{};
  regard_gradients gradients{};

  Arguments() = default;
  // With no buffers, it serves only for asking.
  Arguments(const Case& spec, regard_device device, const BySlot<std::byte*>& buffers = {});
};

}  // namespace regard::conformance
