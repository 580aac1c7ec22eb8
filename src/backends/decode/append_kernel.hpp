// Appends to a cache. A wave takes one head of one token of k, v or q.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/gpu/search.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "semantics/append.hpp"

namespace regard::decode {

struct AppendParams {
  Append append;
  IndexFault* pending = nullptr;

  REGARD_INLINE int64_t rows_of(const Transfer& transfer) const {
    return int64_t{append.entries()} * transfer.tokens * transfer.heads;
  }
  // The last ones each check a sequence.
  REGARD_INLINE int64_t waves() const {
    return rows_of(append.k) + rows_of(append.v) + rows_of(append.q) + append.batch;
  }
};

template <class Arch>
struct AppendTokens : gpu::SmallKernel {
  using Params = AppendParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const Append& append = params.append;
    int64_t task = block * waves + Arch::wave();
    REGARD_NO_UNROLL
    for (int n = 0; n < 3; ++n) {
      const Transfer& transfer = n == 0 ? append.k : n == 1 ? append.v : append.q;
      if (task < params.rows_of(transfer))
        return move_row(params, transfer, n == 2,
                        coordinates_in({1, 1, transfer.tokens, transfer.heads}, task));
      task -= params.rows_of(transfer);
    }
    if (task >= append.batch || Arch::lane() != 0) return;
    const NewTokens tokens(append, static_cast<int32_t>(task));
    if (tokens.fault) gpu::store_fault<Arch>(params.pending, tokens.fault);
    if (append.new_lengths.given()) append.new_lengths.store(task, tokens.new_length());
  }

 private:
  // Heads go fastest, so they are the columns of `at`.
  REGARD_DEVICE static void move_row(const Params& params, const Transfer& transfer, bool is_query,
                                     const Shape& at) {
    const Append& append = params.append;
    const int32_t head = at.columns;
    const auto starts_by_then = [&](int32_t batch) { return append.offsets(batch) <= at.rows; };
    const int32_t batch = append.offsets.given() ? gpu::last_where(append.batch, starts_by_then) : at.batch;
    const auto fill_query = [&](float value) {
      if (is_query) write(transfer, batch, head, {batch, at.rows}, [=](int32_t) { return value; });
    };
    if (append.batch == 0) return fill_query(0);
    const NewTokens tokens(append, batch);
    const int64_t index = at.rows - tokens.first_row;
    if (tokens.fault) return fill_query(__builtin_nanf(""));
    if (append.offsets.given() && (index < 0 || index >= tokens.count)) return fill_query(0);

    const Destination destination =
        is_query ? Destination{{batch, at.rows}, true} : destination_of(append, batch, tokens, index);
    if (destination.fault && head == 0 && Arch::lane() == 0)
      gpu::store_fault<Arch>(params.pending, destination.fault);
    if (!destination.exists) return;
    const int64_t source = transfer.from.offset(batch, head, at.rows);
    const int64_t position = tokens.position + (is_query && append.q_at_first_position ? 0 : index);
    write(transfer, batch, head, destination.slot, [&](int32_t column) {
      return rotated(append, transfer, source, column, position,
                     [](const View& view, int64_t offset) { return gpu::load_float<Arch>(view, offset); });
    });
  }

  template <class Value>
  REGARD_DEVICE static void write(const Transfer& transfer, int32_t batch, int32_t head, Slot slot,
                                  Value value) {
    const View& to = transfer.to;
    const int64_t first = to.offset(slot.batch, head, slot.row);
    const float descale = descale_of(transfer.descale, batch, head);
    REGARD_NO_UNROLL
    for (int32_t column = Arch::lane(); column < transfer.dim; column += Arch::wave_size) {
      const int64_t offset = first + column * to.column_stride;
      const float element = value(column);
      if (to.dtype == DType::e4m3) {
        Arch::store(to.at<Float8>(offset), Float8::from(element / descale));
      } else {
        gpu::store_float<Arch>(to, offset, element);
      }
    }
  }
};

}  // namespace regard::decode
