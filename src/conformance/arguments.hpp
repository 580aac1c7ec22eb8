// A case as the C ABI sees it.
#pragma once

#include "conformance/tensor.hpp"

namespace regard::conformance {

// The tensors among the fields of the C structs.
// clang-format off
enum class Field : uint8_t {
  q, k, v, mask, bias, slopes, sinks, lengths_q, lengths_kv, offsets_q, offsets_kv, ids_q, ids_kv,
  positions_q, positions_kv, page_table, draft_mask, rng_state, dout, dlse, k_descale, v_descale,
  tq, tk, tv, tbias, tsinks,
  q_descale, block_indices, block_mask_indices, block_masks, relative_bias, score_floats, score_integers,
  out, lse, stats, max_scores, tout, tlse, dq, dk, dv, dbias, dsinks, drelative_bias, dscore_floats,
};
// clang-format on
inline constexpr size_t field_count = static_cast<size_t>(Field::dscore_floats) + 1;
inline constexpr std::array result_fields{
    Field::out,          Field::lse, Field::stats, Field::max_scores, Field::tout,   Field::tlse,
    Field::dq,           Field::dk,  Field::dv,    Field::dbias,      Field::dsinks, Field::drelative_bias,
    Field::dscore_floats};

constexpr bool is_result(Field field) { return field >= Field::out; }
constexpr bool is_score(Field field) { return field == Field::lse || field == Field::max_scores; }
constexpr bool is_derivative(Field field) { return field >= Field::tout; }
constexpr bool is_gradient(Field field) { return field >= Field::dq; }
const char* name_of_result(Field field);

template <class T>
struct ByField {
  std::array<T, field_count> items{};

  T& operator[](Field field) { return items[static_cast<size_t>(field)]; }
  const T& operator[](Field field) const { return items[static_cast<size_t>(field)]; }
};

inline constexpr int64_t block_tokens = REGARD_BLOCK_TOKENS;
inline constexpr int64_t block_mask_count = 7;

ByField<Geometry> lay_out(const Case& spec);

// Dropout's seed and offset, which use all 64 bits.
std::array<int64_t, 2> random_state_of(const Case& spec);

struct Arguments {
  regard_problem problem{};
  regard_outputs outputs{};
  regard_gradients gradients{};
  regard_tangents tangents{};

  Arguments() = default;
  // With no buffers, the call can be planned but not run. `problem.score_function` points into `spec`.
  Arguments(const Case& spec, regard_device device, const ByField<std::byte*>& buffers = {});
};

}  // namespace regard::conformance
