// The kernels that turn backward's float32 and double sums into gradients of the caller's type and layout.
#include "backends/hopper/small/grid.cuh"

namespace regard::hopper {
namespace {

// A warp reads 16 rows of sums that lie in the order of a fragment's registers.
template <int Columns>
__device__ Fragment<Columns> read_blocks(const float* sums, int columns) {
  Fragment<Columns> read;
  unrolled<Columns / 8>([&](int k) {
    const float4 four =
        8 * k < columns ? __ldcs(reinterpret_cast<const float4*>(sums) + k * warp_size + lane()) : float4{};
    read.set_four(k, four);
  });
  return read;
}

struct DqJob {
  Side queries;
  int32_t batch, heads, dim, tile_rows;
  float scale;
  DqSums sums;
  View dq;
};

// The batch entry that one of a head's tiles belongs to.
__device__ int32_t entry_of(const DqJob& job, int64_t tile) {
  if (!job.queries.packed()) return static_cast<int32_t>(tile / job.sums.tiles_per_entry);
  Interval entries{0, job.batch};
  while (entries.size() > 1) {
    const int32_t middle = entries.begin + entries.size() / 2;
    const bool reached =
        job.sums.tile(middle, 0, span_of(job.queries, middle).first_row, job.tile_rows) <= tile;
    (reached ? entries.begin : entries.end) = middle;
  }
  return entries.begin;
}

// A block takes one tile, and each warp the piece that the same consumer warp of the fused kernel summed. The
// last tiles go first, since they may still be in L2.
template <class Element, int Columns>
__global__ void dq_kernel(const __grid_constant__ DqJob job) {
  await_earlier_kernels();
  const int64_t tiles = job.sums.tiles_per_head * job.heads;
  each_task<small_threads>(tiles, [&](int64_t task) {
    int64_t tile = tiles - 1 - task;
    const int32_t head = peel(tile, job.heads);
    const int32_t batch = entry_of(job, tile);
    const Span span = span_of(job.queries, batch);
    const int64_t first = (tile - job.sums.tile(batch, 0, span.first_row, job.tile_rows)) * job.tile_rows;
    if (first < 0 || first >= span.length) return;

    const auto warp = static_cast<int>(threadIdx.x / warp_size);
    const int64_t threads_before = (head * job.sums.tiles_per_head + tile) * small_threads + warp * warp_size;
    const auto sums = read_blocks<Columns>(job.sums.data + threads_before * (Columns / 2), Columns);
    const int column = warp * warp_rows / job.tile_rows * Columns;
    unrolled<2>([&](int half) {
      const int64_t row = first + warp * warp_rows % job.tile_rows + lane_row(half);
      store_row(sums, half, job.scale,
                job.dq.at<Element>(job.dq.offset(batch, head, span.first_row + row) + column),
                row < span.length ? job.dim - column : 0);
    });
  });
}

// Rows outside every sequence are summed too. The call's last kernel overwrites them with zeros.
struct PartsJob {
  View partial, gradient;
  int32_t heads, parts, rows, dim;
  int64_t tasks;
};

template <class Element>
__global__ void parts_kernel(const __grid_constant__ PartsJob job) {
  await_earlier_kernels();
  each_task<1>(job.tasks, [&](int64_t task) {
    const int32_t column = 4 * peel(task, job.dim / 4);
    const int32_t row = peel(task, job.rows);
    const int32_t head = peel(task, job.heads);
    float4 sum{};
#pragma unroll 4
    for (int32_t part = 0; part < job.parts; ++part) {
      const float4 four = __ldcs(reinterpret_cast<const float4*>(
          job.partial.at<float>(job.partial.offset(task, head * job.parts + part, row) + column)));
      sum = {sum.x + four.x, sum.y + four.y, sum.z + four.z, sum.w + four.w};
    }
    *reinterpret_cast<uint2*>(job.gradient.at<Element>(job.gradient.offset(task, head, row) + column)) = {
        pack_pair<Element>(sum.x, sum.y), pack_pair<Element>(sum.z, sum.w)};
  });
}

struct DbiasJob {
  BiasGradient sums;
  View dbias;
  Shape shape;
  int64_t tasks;
  int32_t piece_columns = 0;
};

template <class Sum>
__device__ const Sum* block_at(const BiasGradient& sums, int64_t batch, int32_t head, int32_t row,
                               int32_t column) {
  const int64_t block = batch * sums.batch_stride + head * sums.head_stride +
                        row / warp_rows * sums.row_stride + column / 8 * sums.column_stride;
  return static_cast<const Sum*>(sums.sums) + block * 4 * warp_size;
}

// One element of dbias. If rows or columns are broadcast, it is the sum of its block along that axis.
template <class Sum>
__device__ float total(const DbiasJob& job, int64_t batch, int32_t head, int32_t row, int32_t column) {
  const Sum* block = block_at<Sum>(job.sums, batch, head, row, column);
  Sum sum = 0;
  for (int r = row % warp_rows; r < (job.shape.rows == 1 ? warp_rows : row % warp_rows + 1); ++r) {
    for (int c = column % 8; c < (job.shape.columns == 1 ? 8 : column % 8 + 1); ++c) {
      sum += block[(r % 8 * 4 + c / 2) * 4 + r / 8 * 2 + c % 2];
    }
  }
  return static_cast<float>(sum);
}

// Writes a dbias of any type and strides. A warp takes a piece of a row.
__global__ void dbias_kernel(const __grid_constant__ DbiasJob job) {
  await_earlier_kernels();
  each_task<warp_size>(job.tasks, [&](int64_t task) {
    const int32_t first = peel(task, ceil_div(job.shape.columns, job.piece_columns)) * job.piece_columns;
    const int32_t end = first + lesser(job.shape.columns - first, job.piece_columns);
    const int32_t row = peel(task, job.shape.rows);
    const int32_t head = peel(task, job.shape.heads);
#pragma unroll 4
    for (int32_t column = first + lane(); column < end; column += warp_size) {
      float value = 0;
      if (job.sums.mode == BiasGradient::Mode::add) value = total<float>(job, task, head, row, column);
      if (job.sums.mode == BiasGradient::Mode::add_exact) value = total<double>(job, task, head, row, column);
      job.dbias.store(job.dbias.offset(task, head, row, column), value);
    }
  });
}

constexpr int dbias_piece_columns = 64;

// The fast path, for a dbias with aligned rows. A warp reads a few blocks just as they were written.
template <class Stored>
__global__ void aligned_dbias_kernel(const __grid_constant__ DbiasJob job) {
  await_earlier_kernels();
  each_task<warp_size>(job.tasks, [&](int64_t task) {
    const int32_t column = peel(task, ceil_div(job.shape.columns, dbias_piece_columns)) * dbias_piece_columns;
    const int32_t first_row = peel(task, ceil_div(job.shape.rows, warp_rows)) * warp_rows;
    const int32_t head = peel(task, job.shape.heads);
    const int32_t columns = job.shape.columns - column;
    const auto sums =
        read_blocks<dbias_piece_columns>(block_at<float>(job.sums, task, head, first_row, column), columns);
    unrolled<2>([&](int half) {
      const int32_t row = first_row + lane_row(half);
      store_row(sums, half, 1, job.dbias.at<Stored>(job.dbias.offset(task, head, row, column)),
                row < job.shape.rows ? columns : 0);
    });
  });
}

// Calls `action` with a value of the element type, which tells it that type.
template <class Action>
void with_element(DType type, Action action) {
  type == DType::bfloat16 ? action(BFloat16{}) : action(Float16{});
}

}  // namespace

void finish_dq(const Problem& problem, const DqSums& sums, int tile_rows, int piece_columns, const View& dq,
               arch::Launcher& launcher) {
  const int64_t tiles = sums.tiles_per_head * problem.heads;
  const DqJob job{problem.queries, problem.batch, problem.heads, problem.dim,
                  tile_rows,       problem.scale, sums,          dq};
  with_element(dq.dtype, [&]<class Element>(Element) {
    if (piece_columns == 32) return launch_tasks<small_threads, dq_kernel<Element, 32>>(launcher, tiles, job);
    launch_tasks<small_threads, dq_kernel<Element, 64>>(launcher, tiles, job);
  });
}

void finish_parts(const Problem& problem, const View& partial, int32_t parts, int32_t dim,
                  const View& gradient, arch::Launcher& launcher) {
  const int64_t entries = problem.keys.packed() ? 1 : problem.batch;
  const int64_t tasks = entries * problem.kv_heads * problem.keys.capacity * (dim / 4);
  const PartsJob job{partial, gradient, problem.kv_heads, parts, problem.keys.capacity, dim, tasks};
  with_element(gradient.dtype,
               [&]<class Element>(Element) { launch_tasks<1, parts_kernel<Element>>(launcher, tasks, job); });
}

void finish_dbias(const BiasGradient& sums, const Gradients& gradients, arch::Launcher& launcher) {
  const Shape shape = gradients.bias_shape;
  const View& dbias = gradients.dbias;
  const int64_t planes = int64_t{shape.batch} * shape.heads;
  if (sums.mode != BiasGradient::Mode::add || shape.rows == 1 || shape.columns % 8 != 0 ||
      !is_mappable(as_16_bits(dbias))) {
    // With a single row, each element is a sum over 16 rows, so a warp takes fewer of them.
    const int32_t columns = shape.rows == 1 ? warp_size : 1024;
    const int64_t tasks = planes * shape.rows * ceil_div(shape.columns, columns);
    return launch_tasks<warp_size, dbias_kernel>(launcher, tasks,
                                                 DbiasJob{sums, dbias, shape, tasks, columns});
  }

  const int64_t pieces =
      planes * ceil_div(shape.rows, warp_rows) * ceil_div(shape.columns, dbias_piece_columns);
  const auto finish = [&]<class Stored>(Stored) {
    launch_tasks<warp_size, aligned_dbias_kernel<Stored>>(launcher, pieces,
                                                          DbiasJob{sums, dbias, shape, pieces});
  };
  dbias.dtype == DType::float32 ? finish(float{}) : with_element(dbias.dtype, finish);
}

}  // namespace regard::hopper
