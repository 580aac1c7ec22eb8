// A consumer warpgroup copies its own queries to shared memory, and quantises 16-bit ones to int8 on the way,
// with a scale for each row. The four lanes of a row take its 16-byte chunks by turns. If the softmax scale
// times the descales is negative, q is negated, so that scores always have a positive unit.
#pragma once

#include "backends/hopper/eight_bit/memory.cuh"

namespace regard::hopper::eight_bit {

template <class Element>
REGARD_SM90 const Element* query_row(const Params& params, const Step& step, OwnRow row) {
  const View& q = params.problem.q;
  return q.at<Element>(q.offset(step.batch, step.head + row.head, step.own.row + row.token));
}

template <Kernel K>
class Queries {
 public:
  REGARD_SM90 Queries(const KernelParams& params, Memory<K>& memory, const Step& step, Consumer consumer)
      : params_(params), problem_(params.common.problem), memory_(memory), step_(step), consumer_(consumer) {}

  // Returns the unit of e4m3 scores. For int8 scores it leaves each row's unit in `Memory::rounded` instead.
  REGARD_SM90 float load() const {
    float unit = 0;
    if constexpr (!K.rounds()) {
      unit = copy();
    } else if (problem_.q.dtype == DType::bfloat16) {
      round<BFloat16>();
    } else {
      round<Float16>();
    }
    fence_async_proxy();
    meet_in_group<tiling.groups>(consumer_.group);
    return unit;
  }

 private:
  static constexpr Tiling tiling = K.tiling;
  static constexpr int chunk_columns = 16;
  static constexpr int chunks = tiling.dim / chunk_columns / 4;  // of a row, for each lane

  REGARD_SM90 static int column_of_chunk(int n) { return (4 * n + lane() % 4) * chunk_columns; }

  // Loads a lane's part of one row, with zeros past the last token and past the head dim.
  template <class Element, int Count>
  REGARD_SM90 void fetch(int half, uint4 (&loaded)[Count]) const {
    constexpr int width = sizeof(Element);
    const OwnRow row = own_row<tiling>(params_.common, consumer_, half);
    const int dim = row.token < step_.own.count ? problem_.dim : 0;
    const Element* start = query_row<Element>(params_.common, step_, row);
    unrolled<Count>([&](int n) {
      const int column = column_of_chunk(n / width) + n % width * chunk_columns / width;
      loaded[n] = column < dim ? __ldg(reinterpret_cast<const uint4*>(start + column)) : uint4{};
    });
  }

  REGARD_SM90 void store(int half, int n, uint4 chunk) const {
    const uint32_t row = consumer_.warp * warp_rows + lane_row(half);
    uint8_t* tile = memory_.queries[consumer_.group].storage;
    *reinterpret_cast<uint4*>(tile + swizzled_offset(group_rows, row, column_of_chunk(n) / 2)) = chunk;
  }

  REGARD_SM90 float copy() const {
    uint4 loaded[2][chunks];
    unrolled<2>([&](int half) { fetch<Float8>(half, loaded[half]); });
    const float unit = problem_.scale * descale_of(problem_.q_descale, step_.batch, step_.kv_head) *
                       descale_of(problem_.k_descale, step_.batch, step_.kv_head);
    const uint32_t signs = unit < 0 ? 0x80808080U : 0;
    unrolled<2 * chunks>([&](int n) {
      const uint4 x = loaded[n % 2][n / 2];
      store(n % 2, n / 2, {x.x ^ signs, x.y ^ signs, x.z ^ signs, x.w ^ signs});
    });
    return at_most(larger_magnitude(0x1p-100F, unit), 0x1p125F);
  }

  template <class Element>
  REGARD_SM90 void round() const {
    uint4 loaded[2][2 * chunks];
    unrolled<2>([&](int half) { fetch<Element>(half, loaded[half]); });
    const auto piece = [&](int half, int n) { return bits_as<Piece<Element>>(loaded[half][n]); };
    unrolled<2>([&](int half) {
      uint32_t peaks = 0;
      unrolled<8 * chunks>([&](int n) { peaks = larger_magnitudes(peaks, piece(half, n / 4).word[n % 4]); });
      unrolled<2>([&](int n) { peaks = __vmaxu2(peaks, __shfl_xor_sync(all_lanes, peaks, 1 << n)); });
      const float unit = unit_for(unpack<Element>(max(peaks & 0xFFFFU, peaks >> 16), 0), largest_int8);
      const float factor = copysignf(fast_reciprocal(unit), problem_.scale);
      const auto bytes = [&](int n) { return pack_int8([&](int k) { return piece(half, n)[k]; }, factor); };
      unrolled<chunks>([&](int n) {
        const uint2 low = bytes(2 * n);
        const uint2 high = bytes(2 * n + 1);
        store(half, n, {low.x, low.y, high.x, high.y});
      });
      memory_.rounded[consumer_.row(half)].unit = unit * fabsf(problem_.scale);
    });
    find_shifts(piece);
  }

  // Computes each `RoundedQuery::shift`. Only lse, the statistics and sinks depend on it.
  template <class PieceAt>
  REGARD_SM90 void find_shifts(PieceAt piece) const {
    const Outputs& outputs = params_.common.outputs;
    float dot[2] = {0, 0};
    if (outputs.lse.given() || outputs.stats.given() || problem_.sinks.given()) {
      const float* means =
          params_.staged.key_means + params_.staged.first_column(problem_, step_.batch, step_.kv_head);
      unrolled<4 * chunks>([&](int n) {
        const float4 four = __ldg(reinterpret_cast<const float4*>(means + column_of_chunk(n / 4)) + n % 4);
        const float mean[] = {four.x, four.y, four.z, four.w};
        unrolled<8>([&](int k) {
          dot[k / 4] = fmaf(piece(k / 4, n / 2)[n % 2 * 4 + k % 4], mean[k % 4], dot[k / 4]);
        });
      });
    }
    unrolled<2>(
        [&](int half) { memory_.rounded[consumer_.row(half)].shift = row_sum(dot[half]) * problem_.scale; });
  }

  const KernelParams& params_;
  const Problem& problem_;
  Memory<K>& memory_;
  const Step& step_;
  Consumer consumer_;
};

}  // namespace regard::hopper::eight_bit
