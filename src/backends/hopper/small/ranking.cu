// Orders ragged sequences by a counting sort on their tile counts. Ties may fall either way.
#include "backends/hopper/small/grid.cuh"

namespace regard::hopper {
namespace {

struct RankJob {
  Side side;
  int32_t batch, rows;
  RankedSequence* ranking;
  uint32_t* counter;
};

// Across the block: the sum of the values before this thread's. `total` grows by the sum of all.
__device__ int64_t running_sum(int64_t value, int64_t& total) {
  __shared__ int64_t warp_sums[small_threads / warp_size];
  int64_t sum = value;
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(all_lanes, sum, distance);
    if (lane() >= distance) sum += earlier;
  }
  __syncthreads();
  if (lane() == warp_size - 1) warp_sums[threadIdx.x / warp_size] = sum;
  __syncthreads();
  int64_t before = 0;
  for (unsigned warp = 0; warp < small_threads / warp_size; ++warp) {
    if (warp == threadIdx.x / warp_size) before = total;
    total += warp_sums[warp];
  }
  return before + sum - value;
}

__global__ void rank(const __grid_constant__ RankJob job) {
  __shared__ int32_t places[small_threads];
  const auto tiles_of = [&](int64_t batch) {
    return ceil_div(span_of(job.side, static_cast<int32_t>(batch)).length, job.rows);
  };
  // Eight buckets to a power of two, from the float's own bits.
  const auto bucket_of = [&](int64_t batch) {
    return small_threads - 1 - ((__float_as_int(static_cast<float>(tiles_of(batch) + 1)) >> 20) - 127 * 8);
  };

  places[threadIdx.x] = 0;
  __syncthreads();
  await_earlier_kernels();
  if (threadIdx.x == 0) *job.counter = 0;
  each_task<1>(job.batch, [&](int64_t batch) { atomicAdd(&places[bucket_of(batch)], 1); });
  __syncthreads();
  int64_t sequences = 0;
  places[threadIdx.x] = static_cast<int32_t>(running_sum(places[threadIdx.x], sequences));
  __syncthreads();
  each_task<1>(job.batch, [&](int64_t batch) {
    job.ranking[atomicAdd(&places[bucket_of(batch)], 1)].batch = static_cast<int32_t>(batch);
  });
  __syncthreads();

  int64_t tiles = 0;
  for (int64_t first = 0; first <= job.batch; first += small_threads) {
    const int64_t place = first + threadIdx.x;
    const int64_t before = running_sum(place < job.batch ? tiles_of(job.ranking[place].batch) : 0, tiles);
    if (place <= job.batch) job.ranking[place].tiles_before = static_cast<int32_t>(before);
  }
}

}  // namespace

const RankedSequence* rank_sequences(const Side& side, int32_t batch, int32_t rows, uint32_t* counter,
                                     Workspace& workspace, arch::Launcher& launcher) {
  auto* ranking = workspace.take<RankedSequence>(int64_t{batch} + 1);
  launch<rank>(launcher, {1, small_threads / warp_size}, RankJob{side, batch, rows, ranking, counter});
  return ranking;
}

}  // namespace regard::hopper
