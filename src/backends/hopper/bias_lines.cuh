// Bias *lines*: biases for which a row of floats serves a whole tile. A key bias has one float for each key,
// and a relative bias one for each distance between a query and a key.
#pragma once

#include "backends/hopper/step.cuh"

namespace regard::hopper {

// The index in `Problem::relative_bias` for the step's row 0 and column `ahead`, which may be negative.
template <Tiling T>
REGARD_SM90 int64_t relative_place(const Problem& problem, const Step& step, int ahead) {
  return T.owns_queries() ? problem.relative_place(step.own.begin, step.other.begin) + ahead
                          : problem.relative_place(step.other.begin, step.own.begin) - ahead;
}

template <Tiling T>
struct alignas(16) BiasLines {
  static constexpr int keys = T.owns_queries() ? T.columns : T.rows();
  static constexpr int distances = T.rows() + T.columns;

  float of_key[round_up(keys, warp_size)];
  float of_distance[round_up(distances, warp_size)];  // indexed by column - row + T.rows()

  // A whole warp starts the copies. Entries that no real token uses are filled with zeros.
  REGARD_SM90 void start_loading(const Problem& problem, const Step& step, Extras extras) {
    if (extras.has(Extras::key_bias)) {
      const TokenTile tile = T.owns_queries() ? step.other : step.own;
      copy<keys>(of_key, problem.bias.at<float>(problem.bias.offset(step.batch, step.head, 0, tile.begin)),
                 problem.bias.column_stride, {0, tile.count});
    }
    if (extras.has(Extras::relative_bias)) {
      const View& table = problem.relative_bias;
      copy<distances>(
          of_distance,
          table.at<float>(table.offset(step.batch, step.head, relative_place<T>(problem, step, -T.rows()))),
          T.owns_queries() ? table.row_stride : -table.row_stride,
          step.other.count > 0 ? Interval{T.rows() + 1 - step.own.count, T.rows() + step.other.count}
                               : Interval{});
    }
  }

  // This and `with_distances` call change(score, bias) for each of the lane's scores.
  template <class Change>
  REGARD_SM90 void with_keys(Fragment<T.columns>& scores, Consumer consumer, Change change) const {
    const float* mine = of_key + (T.owns_queries() ? lane_column() : consumer.row(0));
    unrolled<T.columns / 8>([&](int block) {
      const float2 pair =
          T.owns_queries() ? *reinterpret_cast<const float2*>(mine + 8 * block) : float2{mine[0], mine[8]};
      unrolled<4>([&](int k) {
        change(scores[4 * block + k], (T.owns_queries() ? k % 2 : half_of(k)) == 0 ? pair.x : pair.y);
      });
    });
  }

  // A lane's second row meets the same values as its first, 8 columns on.
  template <class Change>
  REGARD_SM90 void with_distances(Fragment<T.columns>& scores, Consumer consumer, Change change) const {
    const float* mine = of_distance + T.rows() + lane_column() - consumer.row(0);
    scores.each([&](float& x, int i) { change(x, mine[column_of(i) - 8 * half_of(i)]); });
  }

 private:
  template <int Count>
  REGARD_SM90 static void copy(float* to, const float* from, int64_t stride, Interval present) {
#pragma unroll 2
    for (int n = lane(); n < Count; n += warp_size)
      copy_word(shared_address(to + n), from + n * stride, present.contains(n));
  }
};

}  // namespace regard::hopper
