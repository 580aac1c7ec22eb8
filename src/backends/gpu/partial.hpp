// Attention over some of a row's keys, not yet normalised: how such results are stored, merged and finished.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/gpu/math.hpp"
#include "backends/gpu/parts.hpp"
#include "semantics/softmax.hpp"

namespace regard::gpu {

template <class Arch>
REGARD_DEVICE FinishedRow<float> finish_with_sink(RowStats stats, const View& sinks, int32_t head) {
  return finish_row<Math<Arch>>(stats,
                                sinks.given() ? load_float<Arch>(sinks, sinks.offset(0, head)) : -infinity);
}

// Writes whichever of lse, max_scores and stats the call wants.
template <class Arch>
REGARD_DEVICE void write_row_results(const Outputs& outputs, const FinishedRow<float>& finished,
                                     int32_t batch, int32_t head, int32_t row) {
  const auto write = [&](const View& view, int index, float value) {
    if (view.given()) Arch::store(view.at<float>(view.offset(batch, head, row, index)), value);
  };
  write(outputs.lse, 0, finished.lse);
  write(outputs.max_scores, 0, finished.max_score);
  write(outputs.stats, 0, finished.stats.max);
  write(outputs.stats, 1, finished.stats.sum);
}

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

 private:
  REGARD_DEVICE static Elements<float>* place_of(const Parts& parts, int64_t row, int column) {
    return reinterpret_cast<Elements<float>*>(parts.outs + row * parts.chunks_per_row.value() * columns +
                                              column);
  }
};

// Normalises and writes a row whose parts have all been merged. `row` is numbered as q's rows are.
template <class Arch>
class ResultRow {
 public:
  REGARD_DEVICE ResultRow(RowStats stats, const View& sinks, const Outputs& outputs, int32_t batch,
                          int32_t head, int32_t row)
      : finished_(finish_with_sink<Arch>(stats, sinks, head)),
        outputs_(outputs),
        out_(outputs.out.at<uint16_t>(outputs.out.offset(batch, head, row))),
        batch_(batch),
        head_(head),
        row_(row) {}

  // `T` is out's type, or void where that is known only at run time.
  template <class T>
  REGARD_DEVICE void write(Partial<Arch> partial, int column) const {
    const bool is_float16 =
        std::is_void_v<T> ? outputs_.out.dtype == DType::float16 : std::is_same_v<T, Float16>;
    partial.scale(finished_.factor);
    arch::Chunk result{};
    REGARD_UNROLL
    for (int n = 0; n < Partial<Arch>::columns; n += 2) {
      const auto pack = [&]<class Type>(Type) {
        return Arch::template pack<Type>(partial[n], partial[n + 1]);
      };
      result.word[n / 2] = is_float16 ? pack(Float16{}) : pack(BFloat16{});
    }
    Arch::store(reinterpret_cast<arch::Chunk*>(out_ + column), result);
  }

  REGARD_DEVICE void write_stats() const {
    write_row_results<Arch>(outputs_, finished_, batch_, head_, row_);
  }

 private:
  FinishedRow<float> finished_;
  const Outputs& outputs_;
  uint16_t* out_;
  int32_t batch_, head_, row_;
};

}  // namespace regard::gpu
