// Loads a wave's queries into registers, as the left operands of q * transpose(k).
#pragma once

#include "backends/decode/loader.hpp"
#include "backends/decode/roles.hpp"

namespace regard::decode {

// For a 16-bit cache, whose type the queries share. They pass through shared memory.
template <class Arch, Tiling tiling>
struct StagedQueries {
  using Matrix = arch::SharedMatrix<tiling.rows(), tiling.dim>;
  static_assert(Matrix::bytes <= Stage<tiling>::bytes);
  typename Arch::Left fragment[Columns<Arch, tiling>::of_k];

  // Starts the copy to shared memory. The whole block calls it.
  REGARD_DEVICE static void copy(const Params& params, const WorkItem& item, const WaveRoles<tiling>& roles,
                                 Matrix to) {
    constexpr int chunk_columns = Elements<uint16_t>::count;
    constexpr int chunks = tiling.dim / chunk_columns;
    const Problem& problem = params.problem;
    REGARD_NO_UNROLL
    for (uint32_t chunk = Arch::thread(); chunk < static_cast<uint32_t>(roles.padded_rows() * chunks);
         chunk += tiling.waves() * Arch::wave_size) {
      const auto n = static_cast<int>(chunk / chunks);
      const auto column = static_cast<int>(chunk % chunks * chunk_columns);
      Arch::copy_async(to.at(n, column), problem.q.at<uint16_t>(roles.query_offset(params, item, n) + column),
                       n < roles.rows && column < problem.dim);
    }
  }

  REGARD_DEVICE StagedQueries(Matrix from, int first_row) {
    REGARD_UNROLL
    for (int n = 0; n < Columns<Arch, tiling>::of_k; ++n)
      fragment[n] = Arch::load_left(from.fragment(first_row, Columns<Arch, tiling>::first(n)));
  }
};

// For an e4m3 cache. It widens cheaply only to float16, so the queries must be float16 too. Each bfloat16 row
// is scaled by a power of two into float16's range, which is exact for every element within a factor of 2^31
// of the row's largest. Even and odd columns go to separate fragments, to match what `Arch::widen_bytes`
// makes of a key.
template <class Arch, Tiling tiling>
struct ScaledQueries {
  using Layout = typename Arch::Layout;
  static constexpr int pairs = Columns<Arch, tiling>::of_k;
  typename Arch::Left fragment[2 * pairs];
  float factor[Layout::rows];  // undoes that scale, and includes k's descale

  REGARD_DEVICE ScaledQueries(const Params& params, const WorkItem& item, const WaveRoles<tiling>& roles,
                              int first_row) {
    const Problem& problem = params.problem;
    uint32_t words[Layout::rows][pairs][Layout::columns];
    float scale[Layout::rows];
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      const int row = first_row + Layout::first_row(Arch::lane()) + Layout::row_step(r);
      const int exponent =
          exponent_of(problem.q.dtype, load_row(problem, roles.query_offset(params, item, row), words[r]));
      scale[r] = power_of_two(top_exponent - exponent);
      factor[r] =
          power_of_two(exponent - top_exponent) * descale_of(problem.k_descale, item.batch, roles.kv_head);
    }
    REGARD_UNROLL
    for (int n = 0; n < 2 * pairs; ++n) {
      typename Arch::Sums scaled;
      REGARD_UNROLL
      for (int r = 0; r < Layout::rows; ++r) {
        REGARD_UNROLL
        for (int c = 0; c < Layout::columns; ++c)
          scaled.at[r][c] =
              scale[r] *
              gpu::to_float<Arch>(problem.q.dtype, static_cast<uint16_t>(words[r][n / 2][c] >> n % 2 * 16));
      }
      fragment[n] = Arch::template to_left<Float16>(scaled);
    }
  }

 private:
  static constexpr int top_exponent = 14;

  // Returns the bits of the row's largest magnitude. Magnitudes compare as their bits do.
  REGARD_DEVICE static int32_t load_row(const Problem& problem, int64_t offset,
                                        uint32_t (&words)[pairs][Layout::columns]) {
    const auto* row = reinterpret_cast<const uint32_t*>(problem.q.at<uint16_t>(offset));
    uint32_t largest = 0;
    REGARD_UNROLL
    for (int n = 0; n < pairs; ++n) {
      REGARD_UNROLL
      for (int c = 0; c < Layout::columns; ++c) {
        const int pair =
            Columns<Arch, tiling>::first(n) + Layout::first_column(Arch::lane()) + Layout::column_step(c);
        const uint32_t word = words[n][c] = 2 * pair < problem.dim ? Arch::load(row + pair) : 0;
        largest = greater(largest, greater(word & 0x7FFFU, word >> 16 & 0x7FFFU));
      }
    }
    return arch::reduce<Arch, Layout::row_lanes>(static_cast<int32_t>(largest), arch::Greatest{});
  }

  // A row of float16 stays as it is.
  REGARD_DEVICE static int exponent_of(DType type, int32_t size) {
    return type == DType::float16 ? top_exponent : clamped((size >> 7) - 127, -64, 127);
  }

  REGARD_DEVICE static float power_of_two(int exponent) { return bits_as<float>((exponent + 127) << 23); }
};

template <class Arch, Tiling tiling>
using Queries = std::conditional_t<tiling.e4m3, ScaledQueries<Arch, tiling>, StagedQueries<Arch, tiling>>;

}  // namespace regard::decode
