// What backward needs first: each query's rowsum(dout * out) - dlse, and zeroed sums.
#include "backends/hopper/small/grid.cuh"

namespace regard::hopper {
namespace {

struct ZeroJob {
  uint4* memory;
  int64_t count;

  explicit ZeroJob(std::span<std::byte> bytes)
      : memory(reinterpret_cast<uint4*>(bytes.data())),
        count(static_cast<int64_t>(bytes.size() / sizeof(uint4))) {}

  __device__ void run() const {
    each_task<1>(count, [&](int64_t index) { memory[index] = {}; });
  }
};

__global__ void zero_kernel(const __grid_constant__ ZeroJob job) {
  await_earlier_kernels();
  job.run();
}

// Four lanes share a row, and have this many rows in flight.
constexpr int rows_at_once = 2;
constexpr int task_rows = rows_at_once * warp_size / 4;

// Rows that are no sequence's get a value too, which nothing reads.
struct DeltaJob {
  View out, dout, dlse, delta;
  int32_t heads, rows, dim;
  int64_t tasks;
  ZeroJob zeroing;
};

template <class Element>
__global__ void delta_kernel(const __grid_constant__ DeltaJob job) {
  await_earlier_kernels();
  each_task<warp_size>(job.tasks, [&](int64_t task) {
    const int32_t head = peel(task, job.heads);
    const int32_t first = peel(task, ceil_div(job.rows, task_rows)) * task_rows;
    const auto row = [&](int k) { return lesser(first + lane_row(k), job.rows - 1); };
    float sum[rows_at_once] = {};
#pragma unroll 2
    for (int column = 4 * lane_column(); column < job.dim; column += 32) {
      const auto read = [&](const View& from, int k) {
        return __ldg(
            reinterpret_cast<const uint4*>(from.at<Element>(from.offset(task, head, row(k)) + column)));
      };
      unrolled<rows_at_once>([&](int k) { sum[k] += dot<Element>(read(job.out, k), read(job.dout, k)); });
    }
    unrolled<rows_at_once>([&](int k) {
      const float dlse = job.dlse.given() ? *job.dlse.at<float>(job.dlse.offset(task, head, row(k))) : 0;
      *job.delta.at<float>(job.delta.offset(task, head, row(k))) = row_sum(sum[k]) - dlse;
    });
  });
  job.zeroing.run();
}

}  // namespace

void zero(std::span<std::byte> memory, Stream stream) {
  const ZeroJob job(memory);
  launch_tasks<1>(stream, zero_kernel, ceil_div<int64_t>(job.count, 4), job);
}

void compute_delta(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                   const View& delta, std::span<std::byte> to_zero, Stream stream) {
  const int64_t entries = problem.queries.packed() ? 1 : problem.batch;
  const int32_t rows = problem.queries.capacity;
  const int64_t tasks = entries * problem.heads * ceil_div(rows, task_rows);
  const DeltaJob job{outputs.out, gradients.dout, gradients.dlse, delta,           problem.heads,
                     rows,        problem.dim_v,  tasks,          ZeroJob(to_zero)};
  launch_tasks<warp_size>(stream,
                          problem.q.dtype == DType::bfloat16 ? delta_kernel<BFloat16> : delta_kernel<Float16>,
                          greater(tasks, ceil_div<int64_t>(job.zeroing.count, 1024)), job);
}

}  // namespace regard::hopper
