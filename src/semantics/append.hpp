// Appending to a cache: where each new token goes, and what is written there.
#pragma once

#include <cstddef>
#include <string_view>

#include "semantics/index_faults.hpp"

namespace regard {

// A row of the table of an append's tensors, which validation and the native Python module read.
struct AppendTensor {
  std::string_view name;
  regard_tensor regard_append_call::* field;
  bool written = false;
};

#define REGARD_FIELD(name) #name, &regard_append_call::name
inline constexpr AppendTensor append_tensors[] = {{REGARD_FIELD(k)},
                                                  {REGARD_FIELD(v)},
                                                  {REGARD_FIELD(k_cache), true},
                                                  {REGARD_FIELD(v_cache), true},
                                                  {REGARD_FIELD(k_descale)},
                                                  {REGARD_FIELD(v_descale)},
                                                  {REGARD_FIELD(cu_seqlens)},
                                                  {REGARD_FIELD(seqlens_kv)},
                                                  {REGARD_FIELD(page_table)},
                                                  {REGARD_FIELD(slots)},
                                                  {REGARD_FIELD(cos)},
                                                  {REGARD_FIELD(sin)},
                                                  {REGARD_FIELD(positions)},
                                                  {REGARD_FIELD(q)},
                                                  {REGARD_FIELD(q_out), true},
                                                  {REGARD_FIELD(new_seqlens_kv), true}};
#undef REGARD_FIELD

// The copy of k or v into its cache, or of q into q_out. `heads` is 0 where the tensor is not given.
struct Transfer {
  View from, to;
  View descale;
  int32_t tokens = 0;  // of each batch entry of `from`
  int32_t heads = 0;
  int32_t dim = 0;
  int32_t pairs = 0;  // of columns that are rotated
};

// A validated call. Packed tokens without offsets are a batch of single tokens.
struct Append {
  Transfer k, v, q;
  int32_t batch = 0;
  IndexView offsets, lengths, positions, new_lengths;
  IndexView slots;  // (batch, token)
  Paging paging;    // with slots it has no table
  int64_t capacity = 0;
  View cos, sin;       // (row, column)
  int32_t angles = 0;  // the positions that cos and sin cover
  bool interleaved = false;
  bool q_at_first_position = false;

  // The batch entries of k, v and q. Packed sequences share one.
  REGARD_INLINE int32_t entries() const { return offsets.given() ? 1 : batch; }
};

// Throws for bad input. It reads no tensor's data.
Append validate_append(const regard_append_call& given);

// Throws at the first bad index value, before it writes. All tensors must be in host memory.
void append_on_host(const Append& append);

// Where one sequence's new tokens lie, and the first fault in its index values.
struct NewTokens {
  int64_t first_row = 0;
  int64_t count = 0;
  int64_t cached = 0;
  int64_t position = 0;  // the first token's, for rotary embedding
  IndexFault fault;

  REGARD_INLINE NewTokens(const Append& append, int32_t batch) : count(append.k.tokens) {
    const auto require = [&](bool holds, Rule rule, int64_t value) {
      if (!holds && !fault) fault = {rule, Role::key, batch, value};
    };
    if (append.offsets.given()) {
      const int64_t first = append.offsets(batch);
      const int64_t end = append.offsets(int64_t{batch} + 1);
      require(first >= 0, Rule::new_offset, first);
      require(end >= first && end <= append.k.tokens, Rule::new_offset, end);
      first_row = clamped<int64_t>(first, 0, append.k.tokens);
      count = clamped<int64_t>(end, first_row, append.k.tokens) - first_row;
    }
    if (append.lengths.given()) {
      position = cached = append.lengths(batch);
      require(cached >= 0 && cached <= append.capacity - count, Rule::room, cached);
    }
    if (append.positions.given()) position = append.positions(batch);
    const int64_t queries = append.offsets.given() ? count : append.q.tokens;
    const int64_t turned = greater(count, append.q_at_first_position ? lesser<int64_t>(queries, 1) : queries);
    if (append.cos.given() && turned > 0)
      require(position >= 0 && position <= append.angles - turned, Rule::angle, position);
  }

  REGARD_INLINE int64_t new_length() const { return fault ? -1 : cached + count; }
};

struct Destination {
  Slot slot;
  bool exists = false;
  IndexFault fault;
};

// Where the cache takes a sequence's new token number `index`. The sequence must not be at fault.
REGARD_INLINE Destination destination_of(const Append& append, int32_t batch, const NewTokens& tokens,
                                         int64_t index) {
  const Paging& paging = append.paging;
  const auto at = [](int64_t page, int64_t row) {
    return Destination{{static_cast<int32_t>(page), static_cast<int32_t>(row)}, true};
  };
  if (append.slots.given()) {
    const int64_t slot = append.slots(batch, tokens.first_row + index);
    if (slot >= 0 && slot < int64_t{paging.total_pages} * paging.page_size)
      return at(slot / paging.page_size, slot % paging.page_size);
    return {.fault = slot == -1 ? IndexFault{} : IndexFault{Rule::slot, Role::key, batch, slot}};
  }
  const auto place = static_cast<int32_t>(tokens.cached + index);
  if (!paging.given()) return at(batch, place);
  const int64_t page = paging.table(batch, place / paging.page_size);
  if (is_page(paging, page)) return at(page, place % paging.page_size);
  return {.fault = {Rule::page, Role::key, batch, page}};
}

// One element of the row at `offset` of a transfer's source, after rotary embedding. `load(view, offset)`
// reads a float.
template <class Load>
REGARD_INLINE float rotated(const Append& append, const Transfer& transfer, int64_t offset, int32_t column,
                            int64_t position, Load load) {
  const auto element = [&](int32_t n) {
    return load(transfer.from, offset + n * transfer.from.column_stride);
  };
  if (column >= 2 * transfer.pairs) return element(column);
  const int32_t distance = append.interleaved ? 1 : transfer.pairs;
  const bool is_second = append.interleaved ? column % 2 == 1 : column >= transfer.pairs;
  const int32_t pair = append.interleaved ? column / 2 : column - (is_second ? distance : 0);
  const float partner = is_second ? element(column - distance) : -element(column + distance);
  return element(column) * load(append.cos, append.cos.offset(0, 0, position, pair)) +
         partner * load(append.sin, append.sin.offset(0, 0, position, pair));
}

}  // namespace regard
