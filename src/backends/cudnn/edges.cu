#include "arch/cuda/runtime.hpp"
#include "backends/cudnn/edges.hpp"

namespace regard::cudnn {
namespace {

constexpr int block_threads = 256;
constexpr int chunk_elements = 8;  // 16 bytes, to which every row is aligned

struct Row {
  int32_t batch, head, index;

  __device__ int64_t offset_in(const View& view) const { return view.offset(batch, head, index); }
};

struct Rows {
  Problem problem;
  Role side;

  REGARD_INLINE int32_t heads() const { return side == Role::query ? problem.heads : problem.kv_heads; }
  REGARD_INLINE int32_t tokens() const {
    return (side == Role::query ? problem.queries : problem.keys).capacity;
  }
  REGARD_INLINE int64_t count() const { return int64_t{problem.batch} * heads() * tokens(); }

  __device__ Row operator[](int64_t number) const {
    const int64_t plane = number / tokens();
    return {static_cast<int32_t>(plane / heads()), static_cast<int32_t>(plane % heads()),
            static_cast<int32_t>(number % tokens())};
  }

  __device__ bool is_idle(Row row) const {
    const Sequence sequence = sequence_of(problem, row.batch);
    if (side == Role::query) {
      return row.index >= sequence.queries.length || sequence.keys_seen(problem.band).of(row.index).empty();
    }
    return row.index >= sequence.keys.length || sequence.queries_seeing(problem.band).of(row.index).empty();
  }
};

struct WriteLengths {
  Problem problem;
  int32_t* queries;
  int32_t* keys;

  __device__ void operator()(int64_t batch) const {
    const Sequence sequence = sequence_of(problem, static_cast<int32_t>(batch));
    queries[batch] = greater(sequence.queries.length, 1);
    keys[batch] = greater(sequence.keys.length, 1);
  }
};

struct ZeroIdleRows {
  Rows rows;
  int32_t chunks;
  View from, to;

  __device__ void operator()(int64_t number) const {
    const Row row = rows[number / chunks];
    const auto chunk = [&](const View& view) {
      return reinterpret_cast<uint4*>(view.at<uint16_t>(row.offset_in(view))) + number % chunks;
    };
    if (rows.is_idle(row)) {
      *chunk(to) = {};
    } else if (from.data != to.data) {
      *chunk(to) = *chunk(from);
    }
  }
};

struct ZeroAll {
  View view;
  Shape shape;

  __device__ void operator()(int64_t number) const {
    const int64_t row = number / shape.columns;
    const int64_t plane = row / shape.rows;
    view.store(
        view.offset(plane / shape.heads, plane % shape.heads, row % shape.rows, number % shape.columns), 0);
  }
};

struct FinishForward {
  Rows rows;
  View source;
  Outputs outputs;

  __device__ void operator()(int64_t number) const {
    const Row row = rows[number];
    const float lse = rows.is_idle(row) ? -infinity : source.load(row.offset_in(source));
    const bool blind = lse == -infinity;
    if (outputs.lse.given()) outputs.lse.store(row.offset_in(outputs.lse), lse);
    if (outputs.stats.given()) {
      outputs.stats.store(row.offset_in(outputs.stats), blind ? 0 : lse);
      outputs.stats.store(row.offset_in(outputs.stats) + outputs.stats.column_stride, blind ? 0 : 1);
    }
    for (int32_t column = 0; blind && column < rows.problem.dim_v; ++column) {
      outputs.out.store(row.offset_in(outputs.out) + column, 0);
    }
  }
};

struct RestoreLse {
  Rows rows;
  View stats, lse;

  __device__ void operator()(int64_t number) const {
    const Row row = rows[number];
    const float max = stats.load(row.offset_in(stats));
    const float sum = stats.load(row.offset_in(stats) + stats.column_stride);
    lse.store(row.offset_in(lse), sum == 0 ? infinity : max + logf(sum));
  }
};

template <class Step>
__global__ void for_each(int64_t count, const __grid_constant__ Step step) {
  const int64_t stride = int64_t{gridDim.x} * block_threads;
  for (int64_t n = int64_t{blockIdx.x} * block_threads + threadIdx.x; n < count; n += stride) step(n);
}

template <class Step>
void launch(void* stream, int64_t count, const Step& step) {
  const auto blocks =
      static_cast<unsigned>(lesser<int64_t>(ceil_div<int64_t>(count, block_threads), 1 << 16));
  for_each<<<blocks, block_threads, 0, static_cast<cudaStream_t>(stream)>>>(count, step);
  cuda::check(cudaGetLastError(), "launch a kernel beside cuDNN's");
}

}  // namespace

void EdgeKernels::write_lengths(int32_t* queries, int32_t* keys) const {
  launch(stream_, problem_.batch, WriteLengths{problem_, queries, keys});
}

void EdgeKernels::zero_idle_rows(Role side, int32_t dim, const View& from, const View& to) const {
  const ZeroIdleRows step{{problem_, side}, dim / chunk_elements, from, to};
  launch(stream_, step.rows.count() * step.chunks, step);
}

void EdgeKernels::zero_bias_gradient(const View& dbias, Shape shape) const {
  launch(stream_, int64_t{shape.batch} * shape.heads * shape.rows * shape.columns, ZeroAll{dbias, shape});
}

void EdgeKernels::finish_forward(const View& lse, const Outputs& outputs) const {
  const Rows rows{problem_, Role::query};
  launch(stream_, rows.count(), FinishForward{rows, lse, outputs});
}

void EdgeKernels::restore_lse(const View& stats, const View& lse) const {
  const Rows rows{problem_, Role::query};
  launch(stream_, rows.count(), RestoreLse{rows, stats, lse});
}

}  // namespace regard::cudnn
