#include <cstring>

#include "base/error.hpp"
#include "semantics/append.hpp"
#include "semantics/check_indices.hpp"

namespace regard {
namespace {

void check_append(const Append& append) {
  for (int32_t batch = 0; batch < append.batch; ++batch) {
    const NewTokens tokens(append, batch);
    IndexFault fault = tokens.fault;
    for (int64_t index = 0; !fault && index < tokens.count; ++index)
      fault = destination_of(append, batch, tokens, index).fault;
    if (fault) fail(REGARD_INVALID_VALUE, describe(fault));
  }
}

void transfer_token(const Append& append, const Transfer& transfer, int32_t batch, int64_t row, Slot slot,
                    int64_t position) {
  const auto& [from, to, descales, tokens, heads, dim, pairs] = transfer;
  const bool copies =
      pairs == 0 && from.dtype == to.dtype && from.column_stride == 1 && to.column_stride == 1;
  const auto load = [](const View& view, int64_t offset) { return view.load(offset); };
  const int64_t size = size_of(to.dtype);
  for (int32_t head = 0; head < heads; ++head) {
    const int64_t source = from.offset(batch, head, row);
    const int64_t target = to.offset(slot.batch, head, slot.row);
    if (copies) {
      std::memmove(to.at<std::byte>(target * size), from.at<std::byte>(source * size), dim * size);
      continue;
    }
    const float descale = descale_of(descales, batch, head);
    for (int32_t column = 0; column < dim; ++column) {
      const float value = rotated(append, transfer, source, column, position, load);
      if (to.dtype == DType::e4m3) {
        *to.at<Float8>(target + column * to.column_stride) = Float8::from(value / descale);
      } else {
        to.store(target + column * to.column_stride, value);
      }
    }
  }
}

void append_sequence(const Append& append, int32_t batch) {
  const NewTokens tokens(append, batch);
  for (int64_t index = 0; index < tokens.count; ++index) {
    const Destination destination = destination_of(append, batch, tokens, index);
    if (!destination.exists) continue;
    for (const Transfer* transfer : {&append.k, &append.v})
      transfer_token(append, *transfer, batch, tokens.first_row + index, destination.slot,
                     tokens.position + index);
  }
  for (int64_t index = 0; index < (append.offsets.given() ? tokens.count : append.q.tokens); ++index) {
    const auto row = static_cast<int32_t>(tokens.first_row + index);
    transfer_token(append, append.q, batch, row, {batch, row},
                   tokens.position + (append.q_at_first_position ? 0 : index));
  }
  if (append.new_lengths.given()) append.new_lengths.store(batch, tokens.new_length());
}

// Zeroes the rows of a packed q_out that no sequence covers.
void clear_padding(const Append& append) {
  const Transfer& q = append.q;
  for (int32_t row = 0; row < q.tokens; ++row) {
    if (append.batch > 0 && row >= append.offsets(0) && row < append.offsets(append.batch)) continue;
    for (int64_t n = 0; n < int64_t{q.heads} * q.dim; ++n)
      q.to.store(q.to.offset(0, n / q.dim, row, n % q.dim), 0);
  }
}

}  // namespace

void append_on_host(const Append& append) {
  check_append(append);
  for (int32_t batch = 0; batch < append.batch; ++batch) append_sequence(append, batch);
  if (append.offsets.given()) clear_padding(append);
}

}  // namespace regard
