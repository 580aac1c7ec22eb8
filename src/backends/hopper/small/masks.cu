// Sums up masks and segments by blocks, so that the scheduler can tell hidden and whole tiles at a glance.
#include "backends/hopper/small/grid.cuh"

namespace regard::hopper {
namespace {

struct PackJob {
  View mask;
  Shape shape;  // 1 along the axes on which the mask does not vary
  bool owns_queries;
  PackedMask packed;

  __host__ __device__ int32_t query_blocks() const { return ceil_div(shape.rows, block_tokens); }
  __host__ __device__ int32_t key_blocks() const { return ceil_div(shape.columns, block_tokens); }
  __host__ __device__ int64_t blocks() const {
    return int64_t{shape.batch} * shape.heads * query_blocks() * key_blocks();
  }
};

// Bit n is set where byte n is not 0.
__device__ uint32_t nonzero_bytes(uint32_t word) {
  return ((((word & 0x7F7F7F7FU) + 0x7F7F7F7FU) | word) & 0x80808080U) * 0x00204081U >> 28;
}

__device__ uint64_t read_bits(const uint8_t* row, int64_t stride, int count) {
  uint64_t bits = 0;
  if (stride == 1 && count == block_tokens && reinterpret_cast<uintptr_t>(row) % 16 == 0) {
    unrolled<block_tokens / 16>([&](int k) {
      const uint4 bytes = __ldg(reinterpret_cast<const uint4*>(row) + k);
      bits |= uint64_t{nonzero_bytes(bytes.x) | nonzero_bytes(bytes.y) << 4 | nonzero_bytes(bytes.z) << 8 |
                       nonzero_bytes(bytes.w) << 12}
              << 16 * k;
    });
  } else {
#pragma unroll 8
    for (int k = 0; k < count; ++k) bits |= uint64_t{__ldg(row + k * stride) != 0} << k;
  }
  return bits;
}

// Lane r gives row r of a 32 by 32 matrix of bits, and gets column r.
__device__ uint32_t transposed(uint32_t bits) {
  uint32_t low = 0x0000FFFFU;
  for (int distance = 16; distance > 0; distance /= 2, low ^= low << distance) {
    const uint32_t other = __shfl_xor_sync(all_lanes, bits, distance);
    bits = (lane() & distance) != 0 ? (bits & ~low) | (other >> distance & low)
                                    : (bits & low) | (other & low) << distance;
  }
  return bits;
}

// A warp takes a block, and a lane two of its queries.
__global__ void pack(const __grid_constant__ PackJob job) {
  await_earlier_kernels();
  each_task<warp_size>(job.blocks(), [&](int64_t task) {
    const int32_t key_block = peel(task, job.key_blocks());
    const int32_t query_block = peel(task, job.query_blocks());
    const int32_t head = peel(task, job.shape.heads);
    const int32_t key = key_block * block_tokens;
    const int keys = job.shape.columns == 1 ? block_tokens : lesser(job.shape.columns - key, block_tokens);

    uint32_t words[2][2];
    uint32_t found = 0;
    unrolled<2>([&](int half) {
      const int32_t query =
          lesser(query_block * block_tokens + half * warp_size + lane(), job.shape.rows - 1);
      const uint64_t bits = read_bits(job.mask.at<uint8_t>(job.mask.offset(task, head, query, key)),
                                      job.mask.column_stride, keys);
      found |= (bits != 0 ? some_visible : 0) | (__popcll(bits) < keys ? some_hidden : 0);
      unrolled<2>([&](int word) { words[half][word] = static_cast<uint32_t>(bits >> 32 * word); });
    });

    const int32_t own_block = job.owns_queries ? query_block : key_block;
    const int32_t other_block = job.owns_queries ? key_block : query_block;
    job.packed.blocks(task, head, own_block, other_block) =
        static_cast<uint8_t>(__reduce_or_sync(all_lanes, found));
    unrolled<4>([&](int k) {
      const uint32_t bits = job.owns_queries ? words[k / 2][k % 2] : transposed(words[k % 2][k / 2]);
      job.packed.bits(task, head, own_block * block_tokens + k / 2 * warp_size + lane(),
                      2 * other_block + k % 2) = bits;
    });
  });
}

// Own tokens lie side by side, as a warp's lanes write and read them.
template <class T>
MaskArray<T> take_array(const Shape& shape, int64_t own, int64_t other, Workspace& workspace) {
  const auto stride = [](int64_t size, int64_t step) { return size > 1 ? step : 0; };
  return {workspace.take<T>(own * other * shape.heads * shape.batch),
          stride(shape.batch, own * other * shape.heads), stride(shape.heads, own * other), stride(own, 1),
          stride(other, own)};
}

struct SegmentJob {
  const SegmentToken* tokens;
  int32_t length;
  int64_t count;
  SegmentBlock* blocks;
};

__global__ void sum_up(const __grid_constant__ SegmentJob job) {
  await_earlier_kernels();
  each_task<warp_size>(job.count, [&](int64_t task) {
    SegmentBlock& block = job.blocks[task];
    const int32_t first = peel(task, ceil_div(job.length, block_tokens)) * block_tokens + lane();
    const SegmentToken a = job.tokens[task * job.length + lesser(first, job.length - 1)];
    const SegmentToken b = job.tokens[task * job.length + lesser(first + warp_size, job.length - 1)];
    block = {__reduce_min_sync(all_lanes, lesser(a.segment, b.segment)),
             __reduce_max_sync(all_lanes, greater(a.segment, b.segment)),
             __reduce_min_sync(all_lanes, lesser(a.position, b.position)),
             __reduce_max_sync(all_lanes, greater(a.position, b.position))};
  });
}

}  // namespace

PackedMask pack_mask(const Problem& problem, bool owns_queries, Workspace& workspace, Stream stream) {
  const View& mask = problem.mask;
  const auto extent = [](int32_t size, int64_t stride) { return stride == 0 ? lesser(size, 1) : size; };
  const Shape shape{extent(problem.batch, mask.batch_stride), extent(problem.heads, mask.head_stride),
                    extent(problem.queries.max_length, mask.row_stride),
                    extent(problem.keys.max_length, mask.column_stride)};
  const int32_t own = owns_queries ? shape.rows : shape.columns;
  const int32_t other = owns_queries ? shape.columns : shape.rows;
  const auto padded = [](int64_t size, int64_t unit) {
    return size == 1 ? 1 : round_up<int64_t>(size, block_tokens) / unit;
  };
  const PackJob job{
      mask,
      shape,
      owns_queries,
      {take_array<uint32_t>(shape, padded(own, 1), padded(other, 32), workspace),
       take_array<uint8_t>(shape, padded(own, block_tokens), padded(other, block_tokens), workspace)}};
  launch_tasks<warp_size>(stream, pack, job.blocks(), job);
  return job.packed;
}

const SegmentBlock* sum_up_segments(const SegmentToken* tokens, const Side& side, int32_t batch,
                                    Workspace& workspace, Stream stream) {
  const int64_t count = int64_t{batch} * ceil_div(side.max_length, block_tokens);
  const SegmentJob job{tokens, side.max_length, count, workspace.take<SegmentBlock>(count)};
  launch_tasks<warp_size>(stream, sum_up, count, job);
  return job.blocks;
}

}  // namespace regard::hopper
