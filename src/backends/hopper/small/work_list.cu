// Makes the work list in one block, by a counting sort of the sequences: by queue, and then by their longest
// items. Ties may fall either way, which changes no result.
#include "backends/gpu/merge.hpp"
#include "backends/hopper/small/grid.cuh"

namespace regard::hopper {
namespace {

constexpr int buckets = 512;  // also the number of threads

// What the kernel keeps about one sequence between its phases.
struct alignas(16) Notes {
  SequenceLoad load;
  int32_t parts, bucket, place_in_bucket;
  int32_t sorted_batch;  // in notes[n], the sequence that comes nth in the list
};

struct ListJob {
  WorkRules rules;
  WorkList list;
  gpu::Join* joins;
  Notes* notes;
};

constexpr int warps = buckets / warp_size;

// An exclusive prefix sum over the block, which starts from `total`. It adds all the values to `total`.
__device__ int32_t sum_before(int32_t value, int32_t& total) {
  __shared__ int32_t warp_sums[warps];
  int32_t sum = value;
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const int32_t earlier = __shfl_up_sync(all_lanes, sum, distance);
    if (lane() >= distance) sum += earlier;
  }
  if (lane() == warp_size - 1) warp_sums[threadIdx.x / warp_size] = sum;
  __syncthreads();
  const int32_t of_warp = lane() < warps ? warp_sums[lane()] : 0;
  sum += total + __reduce_add_sync(all_lanes, lane() < threadIdx.x / warp_size ? of_warp : 0);
  total += __reduce_add_sync(all_lanes, of_warp);
  __syncthreads();
  return sum - value;
}

// `all` is the load of all sequences, and `bound` the time in products of the compute-bound ones.
struct Totals {
  Load all;
  float bound = 0;

  __device__ void add(const Totals& other) {
    *this = {{all.products + other.all.products, all.memory + other.all.memory}, bound + other.bound};
  }
};

// The order of this sum is fixed, since the splits depend on it, and the result's bits on the splits.
__device__ Totals sum_over_block(Totals sum) {
  __shared__ float3 warp_sums[warps];
  const auto sum_over_warp = [&] {
#pragma unroll 1
    for (int bit = 1; bit < warp_size; bit *= 2) {
      const auto other = [bit](float x) { return __shfl_xor_sync(all_lanes, x, bit); };
      sum.add({{other(sum.all.products), other(sum.all.memory)}, other(sum.bound)});
    }
  };
  sum_over_warp();
  if (lane() == 0) warp_sums[threadIdx.x / warp_size] = {sum.all.products, sum.all.memory, sum.bound};
  __syncthreads();
  const float3 of_warp = lane() < warps ? warp_sums[lane()] : float3{};
  sum = {{of_warp.x, of_warp.y}, of_warp.z};
  sum_over_warp();
  return sum;
}

// A sequence's sort key. The first half of the buckets is the compute-bound queue, and in each half longer
// items come first. The exponent and top three mantissa bits of the time give eight buckets to each doubling.
__device__ int bucket_of(const WorkRules& rules, const SequenceLoad& load, int32_t parts) {
  const float time = __fdividef(WorkRules::item_time(load), static_cast<float>(parts));
  const int length = lesser((__float_as_int(time + 1) >> 20) - 127 * 8, buckets / 2 - 1);
  return (load.bound_by_products() || !rules.owns_queries ? buckets / 2 : buckets) - 1 - length;
}

// Tells the merge kernel to join the parts of each of a split sequence's queries.
__device__ void ask_to_join(const ListJob& job, const ListedSequence& entry, int32_t tokens,
                            int32_t first_join) {
  const int32_t first_row = span_of(job.rules.problem.queries, entry.batch).first_row;
#pragma unroll 1
  for (int32_t n = 0; n < tokens; ++n)
    job.joins[first_join + n] = {entry.first_buffer + n, tokens, entry.parts, entry.batch, first_row + n, 1};
}

// This kernel's time is mostly instruction fetch, so its code is kept short and its loops rolled. A thread
// takes every 512th sequence. The notes are in shared memory, unless the batch is larger than 512.
__global__ void __launch_bounds__(buckets) list_work(const __grid_constant__ ListJob job) {
  __shared__ int32_t places[buckets];
  __shared__ int32_t buffers, joins;
  __shared__ uint4 small_batch[buckets][sizeof(Notes) / sizeof(uint4)];
  const WorkRules& rules = job.rules;
  const uint32_t count = rules.problem.batch;
  Notes* const notes = count <= buckets ? reinterpret_cast<Notes*>(small_batch) : job.notes;
  const auto each_sequence = [&](auto body) {
#pragma unroll 1
    for (uint32_t n = threadIdx.x; n < count; n += buckets) body(static_cast<int32_t>(n), notes[n]);
  };
  places[threadIdx.x] = 0;
  if (threadIdx.x == 0) buffers = joins = 0;
  await_earlier_kernels();

  Totals totals;
  each_sequence([&](int32_t batch, Notes& mine) {
    const SequenceLoad load = mine.load = rules.load_of(batch);
    totals.add({load, load.bound_by_products() ? load.products : 0});
  });
  totals = sum_over_block(totals);
  each_sequence([&](int32_t, Notes& mine) {
    const SequenceLoad load = mine.load;
    const int32_t parts = mine.parts = rules.parts_of(load, totals.all);
    const int bucket = mine.bucket = bucket_of(rules, load, parts);
    mine.place_in_bucket = atomicAdd(&places[bucket], 1);
  });
  __syncthreads();
  int32_t sorted = 0;
  places[threadIdx.x] = sum_before(places[threadIdx.x], sorted);
  __syncthreads();
  each_sequence([&](int32_t batch, const Notes& mine) {
    notes[places[mine.bucket] + mine.place_in_bucket].sorted_batch = batch;
  });
  __syncthreads();

  const int32_t first_of_memory = places[buckets / 2];
  const int32_t blocks = rules.blocks_for_products(totals.bound, totals.all);
  Queue* const queues = job.list.queues;
  int32_t items = 0;
#pragma unroll 1
  for (uint32_t first = 0; first <= count; first += buckets) {
    const uint32_t place = first + threadIdx.x;
    ListedSequence entry{};
    int32_t tokens = 0;
    if (place < count) {
      const Notes& its = notes[entry.batch = notes[place].sorted_batch];
      entry = {0, entry.batch, its.load.tiles, its.load.streamed, its.parts, 0};
      tokens = its.load.tokens;
    }
    entry.items_before = sum_before(entry.tiles * entry.parts * rules.head_sets, items);
    if (entry.parts > 1) {
      entry.first_buffer = atomicAdd(&buffers, entry.parts * tokens);
      ask_to_join(job, entry, tokens, atomicAdd(&joins, tokens));
    }
    if (place <= count) job.list.sequences[place] = entry;
    if (place == count) queues[1].end_item = entry.items_before;
    if (place != first_of_memory) continue;
    queues[0] = {0, 0, blocks, blocks, entry.items_before};
    queues[1].first_sequence = first_of_memory;
    queues[1].first_item = entry.items_before;
    queues[1].blocks = rules.blocks - blocks;
    queues[1].next_item = entry.items_before + rules.blocks - blocks;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  *job.list.join_count = joins;
  *job.list.finished_blocks = 0;
}

}  // namespace

WorkList make_work_list(const WorkRules& rules, gpu::Parts& parts, Workspace& workspace,
                        arch::Launcher& launcher) {
  const WorkList list{workspace.take<ListedSequence>(int64_t{rules.problem.batch} + 1),
                      workspace.take<Queue>(2), workspace.take<int32_t>(1), workspace.take<uint32_t>(1)};
  if (rules.buffers > 0) {
    parts = gpu::lay_out_parts(rules.problem, 1, warp_size);
    gpu::take_buffers(parts, rules.buffers, rules.buffers / 2, workspace);
    parts.join_count = list.join_count;
  }
  launch<list_work>(launcher, {1, buckets / warp_size},
                    ListJob{rules, list, parts.joins, workspace.take<Notes>(rules.problem.batch)});
  return list;
}

}  // namespace regard::hopper
