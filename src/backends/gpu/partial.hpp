// Results over some of the keys.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/gpu/math.hpp"
#include "backends/gpu/parts.hpp"
#include "semantics/softmax.hpp"

namespace regard::gpu {

// A few neighbouring columns of one row: as many as make a chunk of out.
template <class Arch>
struct Partial {
  static constexpr int columns = Elements<uint16_t>::count;
  static constexpr int chunks = columns / Elements<float>::count;

  RowStats stats{-infinity, 0};
  Elements<float> out[chunks] = {};

  REGARD_DEVICE float& operator[](int n) {
    return out[n / Elements<float>::count].at[n % Elements<float>::count];
  }

  REGARD_DEVICE void join(Partial other) {
    const auto [max, sum, mine, theirs] = merge_rows<Math<Arch>>(stats, other.stats);
    stats = {max, sum};
    REGARD_UNROLL
    for (int n = 0; n < columns; ++n) (*this)[n] = (*this)[n] * mine + other[n] * theirs;
  }

  REGARD_DEVICE void scale(float factor) {
    REGARD_UNROLL
    for (int n = 0; n < columns; ++n) (*this)[n] *= factor;
  }

  // `row` is from `Parts::index`.
  REGARD_DEVICE static Partial load(const Parts& parts, int64_t row, int column) {
    Partial partial{Arch::load(parts.stats + row)};
    REGARD_UNROLL
    for (int n = 0; n < chunks; ++n) partial.out[n] = Arch::load(place_of(parts, row, column) + n);
    return partial;
  }

  REGARD_DEVICE void store(const Parts& parts, int64_t row, int column) const {
    if (column == 0) Arch::store(parts.stats + row, stats);
    REGARD_UNROLL
    for (int n = 0; n < chunks; ++n) Arch::store(place_of(parts, row, column) + n, out[n]);
  }

  // Once it covers every key. `row` is numbered as q's rows are. `T` is out's type, or void where that is
  // known only at run time.
  template <class T>
  REGARD_DEVICE void write_result(const View& sinks, const Outputs& outputs, int32_t batch, int32_t head,
                                  int32_t row, int column) {
    const float sink = sinks.given() ? load_float<Arch>(sinks, sinks.offset(0, head)) : -infinity;
    const FinishedRow<float> finished = finish_row<Math<Arch>>(stats, sink);
    arch::Chunk result{};
    REGARD_UNROLL
    for (int n = 0; n < columns; n += 2) {
      const float low = (*this)[n] * finished.factor;
      const float high = (*this)[n + 1] * finished.factor;
      const bool is_float16 =
          std::is_void_v<T> ? outputs.out.dtype == DType::float16 : std::is_same_v<T, Float16>;
      result.word[n / 2] =
          is_float16 ? Arch::template pack<Float16>(low, high) : Arch::template pack<BFloat16>(low, high);
    }
    const auto& [out_view, lse, stats_view, max_scores] = outputs;
    Arch::store(
        reinterpret_cast<arch::Chunk*>(out_view.at<uint16_t>(out_view.offset(batch, head, row, column))),
        result);
    if (column != 0) return;

    const auto write = [&](const View& view, int index, float value) {
      if (view.given()) Arch::store(view.at<float>(view.offset(batch, head, row, index)), value);
    };
    write(lse, 0, finished.lse);
    write(max_scores, 0, finished.max_score);
    write(stats_view, 0, finished.stats.max);
    write(stats_view, 1, finished.stats.sum);
  }

 private:
  REGARD_DEVICE static Elements<float>* place_of(const Parts& parts, int64_t row, int column) {
    return reinterpret_cast<Elements<float>*>(parts.outs + row * parts.chunks_per_row.value() * columns +
                                              column);
  }
};

}  // namespace regard::gpu
