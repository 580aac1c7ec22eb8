// Results over some of the keys. They join by max and sum, never by lse, which loses the sum beside a
// huge score.
#pragma once

#include "backends/gpu/decode/params.hpp"
#include "backends/gpu/elements.hpp"

namespace regard::gpu::decode {

// exp(x - max), for x <= max. It is 0 where both are -inf.
template <class Arch>
REGARD_DEVICE float weight_of(float x, float max) {
  return Arch::exp2((x - (max == -infinity ? 0 : max)) * log2_e);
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
    const float max = arch::Greatest{}(stats.max, other.stats.max);
    const float mine = weight_of<Arch>(stats.max, max);
    const float theirs = weight_of<Arch>(other.stats.max, max);
    stats = {max, stats.sum * mine + other.stats.sum * theirs};
    REGARD_UNROLL
    for (int n = 0; n < columns; ++n) (*this)[n] = (*this)[n] * mine + other[n] * theirs;
  }

  // `row` is from `Params::part_row`.
  REGARD_DEVICE static Partial load(const Params& params, int64_t row, int column) {
    Partial partial{Arch::load(params.parts.stats + row)};
    REGARD_UNROLL
    for (int n = 0; n < chunks; ++n) partial.out[n] = Arch::load(place_of(params, row, column) + n);
    return partial;
  }

  REGARD_DEVICE void store(const Params& params, int64_t row, int column) const {
    if (column == 0) Arch::store(params.parts.stats + row, stats);
    REGARD_UNROLL
    for (int n = 0; n < chunks; ++n) Arch::store(place_of(params, row, column) + n, out[n]);
  }

  // Once it covers every key. `row` is numbered as q's rows are.
  template <class T>
  REGARD_DEVICE void write_result(const Params& params, int32_t batch, int32_t head, int32_t row,
                                  int column) {
    const View& sinks = params.problem.sinks;
    if (sinks.given()) join({{load_float<Arch>(sinks, sinks.offset(0, head)), 1}});

    const bool saw_nothing = stats.sum == 0;
    const float factor = Arch::reciprocal(stats.sum);
    arch::Chunk result{};
    REGARD_UNROLL
    for (int n = 0; n < columns; n += 2) {
      if (!saw_nothing)
        result.word[n / 2] = Arch::template pack<T>((*this)[n] * factor, (*this)[n + 1] * factor);
    }
    const auto& [out_view, lse, stats_view] = params.outputs;
    Arch::store(reinterpret_cast<arch::Chunk*>(out_view.at<T>(out_view.offset(batch, head, row, column))),
                result);
    if (column != 0) return;

    const auto write = [&](const View& view, int index, float value) {
      if (view.given()) Arch::store(view.at<float>(view.offset(batch, head, row, index)), value);
    };
    write(lse, 0, saw_nothing ? -infinity : stats.max + Arch::log(stats.sum));
    write(stats_view, 0, saw_nothing ? 0 : stats.max);
    write(stats_view, 1, stats.sum);
  }

 private:
  REGARD_DEVICE static Elements<float>* place_of(const Params& params, int64_t row, int column) {
    return reinterpret_cast<Elements<float>*>(params.parts.outs + row * params.problem.dim_v + column);
  }
};

}  // namespace regard::gpu::decode
