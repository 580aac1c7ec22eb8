// Appends to a cache. A wave takes one token of k, v or q: one of its heads, or several that are only copied.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/gpu/search.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "semantics/append.hpp"

namespace regard::decode {

struct AppendParams {
  // How the waves divide one of k, v and q.
  struct Division {
    bool in_chunks = false;
    int32_t wave_heads = 1;
    int32_t token_waves = 0;
    int64_t waves = 0;
  };

  Append append;
  IndexFault* pending = nullptr;
  Division divisions[3];

  AppendParams(const Append& given, IndexFault* pending_fault) : append(given), pending(pending_fault) {
    constexpr int32_t wave_elements = 1024;  // enough to make up for finding the token's place
    for (int n = 0; n < 3; ++n) {
      const Transfer& moved = transfer(n);
      if (moved.heads == 0) continue;
      const bool in_chunks = n < 2 && moved.pairs == 0 && moved.dim > 0 && size_of(moved.from.dtype) == 2 &&
                             gpu::is_chunked(moved.from, moved.dim) && gpu::is_chunked(moved.to, moved.dim);
      const int32_t wave_heads = in_chunks ? greater(wave_elements / moved.dim, 1) : 1;
      const int32_t token_waves = ceil_div(moved.heads, wave_heads);
      divisions[n] = {in_chunks, wave_heads, token_waves,
                      int64_t{append.entries()} * moved.tokens * token_waves};
    }
  }

  REGARD_INLINE const Transfer& transfer(int n) const {
    return n == 0 ? append.k : n == 1 ? append.v : append.q;
  }

  // The last ones each check a sequence.
  int64_t waves() const {
    return divisions[0].waves + divisions[1].waves + divisions[2].waves + append.batch;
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
      const Transfer& transfer = params.transfer(n);
      const Params::Division& division = params.divisions[n];
      if (task < division.waves)
        return move_token(params, transfer, division, n == 2,
                          coordinates_in({1, 1, transfer.tokens, division.token_waves}, task));
      task -= division.waves;
    }
    if (task >= append.batch || Arch::lane() != 0) return;
    const NewTokens tokens(append, static_cast<int32_t>(task));
    if (tokens.fault) gpu::store_fault<Arch>(params.pending, tokens.fault);
    if (append.new_lengths.given()) append.new_lengths.store(task, tokens.new_length());
  }

 private:
  // Heads go fastest, so they are the columns of `at`.
  REGARD_DEVICE static void move_token(const Params& params, const Transfer& transfer,
                                       const Params::Division& division, bool is_query, const Shape& at) {
    const Append& append = params.append;
    const int32_t head = at.columns * division.wave_heads;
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
    if (division.in_chunks) {
      const Interval heads{head, head + lesser(division.wave_heads, transfer.heads - head)};
      return copy_chunks(transfer, {batch, at.rows}, heads, destination.slot);
    }
    const int64_t source = transfer.from.offset(batch, head, at.rows);
    const int64_t position = tokens.position + (is_query && append.q_at_first_position ? 0 : index);
    write(transfer, batch, head, destination.slot, [&](int32_t column) {
      return rotated(append, transfer, source, column, position,
                     [](const View& view, int64_t offset) { return gpu::load_float<Arch>(view, offset); });
    });
  }

  REGARD_DEVICE static void copy_chunks(const Transfer& transfer, Slot source, Interval heads, Slot slot) {
    using Halves = gpu::Elements<uint16_t>;
    const int32_t chunks = transfer.dim / Halves::count;
    REGARD_NO_UNROLL
    for (int32_t n = Arch::lane(); n < heads.size() * chunks; n += Arch::wave_size) {
      const int32_t head = heads.begin + n / chunks;
      const int32_t column = n % chunks * Halves::count;
      const auto* from =
          transfer.from.at<uint16_t>(transfer.from.offset(source.batch, head, source.row) + column);
      const arch::Chunk chunk = Arch::load(reinterpret_cast<const arch::Chunk*>(from));
      const int64_t to = transfer.to.offset(slot.batch, head, slot.row) + column;
      if (transfer.to.dtype != DType::e4m3) {
        Arch::store(reinterpret_cast<arch::Chunk*>(transfer.to.at<uint16_t>(to)), chunk);
        continue;
      }
      const float descale = descale_of(transfer.descale, source.batch, head);
      Arch::store(reinterpret_cast<uint64_t*>(transfer.to.at<Float8>(to)),
                  narrowed(bits_as<Halves>(chunk), transfer.from.dtype, descale));
    }
  }

  REGARD_DEVICE static uint64_t narrowed(gpu::Elements<uint16_t> halves, DType type, float descale) {
    uint64_t bytes = 0;
    REGARD_UNROLL
    for (int n = 0; n < gpu::Elements<uint16_t>::count; ++n) {
      const float element = gpu::to_float<Arch>(type, halves.at[n]);
      bytes |= uint64_t{bits_as<uint8_t>(Float8::from(element / descale))} << 8 * n;
    }
    return bytes;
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
