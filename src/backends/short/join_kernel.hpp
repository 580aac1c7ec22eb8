// Adds up the parts of a gradient that several blocks have shared, in a fixed order.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "backends/short/params.hpp"

namespace regard::short_keys {

struct JoinParams {
  Parts parts;
  View result;
  gpu::Divisor heads, rows, columns;
  int32_t elements = 0;
  // Elements for each wave, a power of two. Where that is fewer than its lanes, several lanes share an
  // element's parts.
  gpu::Divisor wave_elements;
};

template <class Arch>
struct Join : gpu::SmallKernel {
  using Params = JoinParams;
  static constexpr int resident_blocks = 16;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int wave_elements = params.wave_elements.value();
    const int32_t element = (static_cast<int32_t>(block) * waves + Arch::wave()) * wave_elements +
                            Arch::lane() % params.wave_elements;
    const int32_t column = element % params.columns;
    const int32_t row = element / params.columns % params.rows;
    const int32_t head = element / params.columns / params.rows % params.heads;
    const int32_t batch = element / params.columns / params.rows / params.heads;
    const int32_t count = element < params.elements ? params.parts.count : 0;
    const int32_t first = Arch::lane() / params.wave_elements;
    const int32_t sharers = Arch::wave_size / params.wave_elements;

    float sum = 0;
    REGARD_NO_UNROLL
    for (int32_t part = first; part < count; part += in_flight * sharers) {
      float terms[in_flight] = {};
      REGARD_UNROLL
      for (int n = 0; n < in_flight; ++n) {
        if (part + n * sharers < count)
          terms[n] = Arch::load(params.parts.at(part + n * sharers, batch, head, row) + column);
      }
      REGARD_UNROLL
      for (const float term : terms) sum += term;
    }
    for (int bit = wave_elements; bit < Arch::wave_size; bit *= 2)
      sum += bits_as<float>(Arch::shuffle_xor(bits_as<uint32_t>(sum), bit));
    if (first == 0 && count > 0)
      gpu::store_float<Arch>(params.result, params.result.offset(batch, head, row, column), sum);
  }

 private:
  static constexpr int in_flight = 4;
};

}  // namespace regard::short_keys
