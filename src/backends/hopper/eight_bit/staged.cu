// The staging kernels. For 16-bit inputs, `survey_tiles` first finds k's mean and v's peaks. `stage_tiles`
// then quantises or copies each tile.
//
// A block takes one tile of one head, and has a thread for each column of `Staged::dim`. Each thread loads 16
// pieces of 8 elements at once, and holds them in registers.
#include "arch/cuda/sm90/launch.hpp"
#include "backends/gpu/search.hpp"
#include "backends/hopper/eight_bit/rounding.cuh"
#include "backends/hopper/eight_bit/staged.hpp"
#include "semantics/sequence.hpp"

namespace regard::hopper::eight_bit {
namespace {

constexpr int most_threads = 256;
constexpr int piece_columns = 8;
constexpr int pieces_per_thread = tile_keys / piece_columns;

struct StageJob {
  Problem problem;
  Staged staged;

  REGARD_INLINE int64_t tiles() const { return int64_t{staged.tiles_per_head} * problem.kv_heads; }
  REGARD_INLINE int64_t sequence_heads() const { return int64_t{problem.batch} * problem.kv_heads; }
};

// One head of one sequence.
struct Source {
  int32_t batch, head;
  Span keys;
  Interval seen;

  REGARD_SM90 Source(const Problem& problem, int32_t batch, int32_t head) : batch(batch), head(head) {
    const Sequence sequence = sequence_of(problem, batch);
    keys = sequence.keys;
    if (sequence.queries.length > 0)
      seen = sequence.keys_seen(problem.band).of_any({0, sequence.queries.length});
  }
};

struct Tile {
  Source source;
  int32_t begin;  // in the sequence
  int64_t index;  // in the workspace

  REGARD_SM90 bool wanted() const { return source.seen.tiles_touched(tile_keys).contains(begin / tile_keys); }
};

// Heads go fastest, since they are usually neighbours in memory.
REGARD_SM90 Tile find_tile(const StageJob& job, uint32_t number) {
  const auto& [problem, staged] = job;
  const auto head = static_cast<int32_t>(number % problem.kv_heads);
  const auto tile = static_cast<int32_t>(number / problem.kv_heads);
  const auto first_tile = [&](int32_t batch) {
    return staged.tile_of(batch, span_of(problem.keys, batch).first_row);
  };
  const int32_t batch = problem.keys.packed()
                            ? gpu::last_where(problem.batch, [&](int32_t n) { return first_tile(n) <= tile; })
                            : tile / staged.tiles_per_entry;
  return {{problem, batch, head}, (tile - first_tile(batch)) * tile_keys, staged.index(head, tile)};
}

// The addresses of 128 rows of k or v, paged or not. All of a block's threads must construct it together.
template <class Element>
class Rows {
 public:
  template <class KeyAt>
  REGARD_SM90 Rows(const Problem& problem, const View& view, int32_t dim, const Source& source, KeyAt key_at)
      : dim_(dim) {
    __shared__ const Element* starts[tile_keys];
    for (int row = static_cast<int>(threadIdx.x); row < tile_keys; row += static_cast<int>(blockDim.x)) {
      const Element* start = nullptr;
      if (const int32_t key = key_at(row); source.seen.contains(key)) {
        const Slot slot = slot_of(problem.paging, source.batch, source.keys, key);
        start = view.at<Element>(view.offset(slot.batch, source.head, slot.row));
      }
      starts[row] = start;
    }
    starts_ = starts;
    __syncthreads();
  }

  REGARD_SM90 Rows(const Problem& problem, const View& view, int32_t dim, const Tile& tile)
      : Rows(problem, view, dim, tile.source, [&](int row) { return tile.begin + row; }) {}

  REGARD_SM90 bool has(int row) const { return starts_[row] != nullptr; }

  REGARD_SM90 Piece<Element> piece(int row, int column) const {
    return has(row) && column < dim_ ? Piece<Element>::load(starts_[row] + column) : Piece<Element>{};
  }

 private:
  const Element* const* starts_;
  int32_t dim_;
};

// Neighbouring threads take neighbouring pieces of a row.
struct AlongRows {
  int column = static_cast<int>(threadIdx.x * piece_columns & (blockDim.x - 1));
  int first_row = static_cast<int>(threadIdx.x * piece_columns / blockDim.x);

  REGARD_SM90 int row(int n) const { return first_row + piece_columns * n; }

  // Reduces the threads' values down each column with `join`. Thread c gets the result for column c.
  template <class Mine, class Join>
  REGARD_SM90 float join_columns(Mine mine, Join join) const {
    __shared__ float partial[piece_columns][most_threads];
    unrolled<piece_columns>([&](int k) { partial[first_row][column + k] = mine(k); });
    __syncthreads();
    float joined = 0;
    unrolled<piece_columns>([&](int k) { joined = join(joined, partial[k][threadIdx.x]); });
    return joined;
  }
};

// Softmax is unchanged by subtracting any one vector from all keys, so the mean of a sample is good enough.
template <class Element>
REGARD_SM90 void find_key_mean(const StageJob& job, const Source& source) {
  const Problem& problem = job.problem;
  const Rows<Element> rows(problem, problem.k, problem.dim, source, [&](int row) {
    return source.seen.begin +
           static_cast<int32_t>(int64_t{source.seen.size()} * (2 * row + 1) / (2 * tile_keys));
  });
  const AlongRows mine;
  float sum[piece_columns] = {};
  unrolled<pieces_per_thread>([&](int n) {
    const Piece<Element> piece = rows.piece(mine.row(n), mine.column);
    unrolled<piece_columns>([&](int k) { sum[k] = fmaf(piece[k], 1.0F / tile_keys, sum[k]); });
  });
  job.staged.key_means[job.staged.first_column(problem, source.batch, source.head) + threadIdx.x] =
      mine.join_columns([&](int k) { return sum[k]; }, [](float a, float b) { return a + b; });
}

template <class Element>
REGARD_SM90 void find_value_peaks(const StageJob& job, const Tile& tile) {
  const Problem& problem = job.problem;
  const Rows<Element> rows(problem, problem.v, problem.dim_v, tile);
  const AlongRows mine;
  Piece<Element> peaks;
  unrolled<pieces_per_thread>([&](int n) {
    const Piece<Element> piece = rows.piece(mine.row(n), mine.column);
    unrolled<4>([&](int k) { peaks.word[k] = larger_magnitudes(peaks.word[k], piece.word[k]); });
  });
  const float peak = mine.join_columns([&](int k) { return peaks[k]; }, larger_magnitude);
  const int64_t first = job.staged.first_column(problem, tile.source.batch, tile.source.head);
  atomicMax(job.staged.value_peaks + first + threadIdx.x, __float_as_uint(peak));
}

REGARD_SM90 float block_peak(float mine) {
  __shared__ uint32_t of_warp[most_threads / warp_size];
  of_warp[threadIdx.x / warp_size] = __reduce_max_sync(all_lanes, __float_as_uint(mine));
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(all_lanes, of_warp[lane() & (blockDim.x / warp_size - 1)]));
}

template <class Element>
REGARD_SM90 void stage_keys(const StageJob& job, const Tile& tile) {
  const auto& [problem, staged] = job;
  const Rows<Element> rows(problem, problem.k, problem.dim, tile);
  const AlongRows mine;
  Piece<Element> pieces[pieces_per_thread];
  unrolled<pieces_per_thread>([&](int n) { pieces[n] = rows.piece(mine.row(n), mine.column); });
  uint8_t* first = staged.keys + tile.index * staged.tile_bytes() + mine.column;
  const auto store = [&](int n, uint2 bytes) {
    *reinterpret_cast<uint2*>(first + mine.row(n) * staged.dim) = bytes;
  };
  if constexpr (std::is_same_v<Element, Float8>) {
    unrolled<pieces_per_thread>([&](int n) { store(n, bits_as<uint2>(pieces[n])); });
  } else {
    // Both terms are halved, so that their difference cannot overflow.
    const float* means = staged.key_means + staged.first_column(problem, tile.source.batch, tile.source.head);
    float half_mean[piece_columns];
    unrolled<piece_columns>([&](int k) { half_mean[k] = means[mine.column + k] / 2; });
    const auto half_centred = [&](int n, int k) { return fmaf(pieces[n][k], 0.5F, -half_mean[k]); };
    float peak = 0;
    unrolled<pieces_per_thread>([&](int n) {
      if (rows.has(mine.row(n)))
        unrolled<piece_columns>([&](int k) { peak = larger_magnitude(peak, half_centred(n, k)); });
    });
    const float half_unit = unit_for(block_peak(peak), largest_int8);
    if (threadIdx.x == 0) staged.key_units[tile.index] = {2 * half_unit};
    const float factor = fast_reciprocal(half_unit);
    unrolled<pieces_per_thread>([&](int n) {
      unrolled<4>([&](int k) { pin_word(pieces[n].word[k]); });  // or the unpacked floats all stay live
      store(n, pack_int8([&](int k) { return half_centred(n, k); }, rows.has(mine.row(n)) ? factor : 0));
    });
  }
}

// Transposes a tile. A thread takes 16 keys of 8 columns, and writes 16 bytes to the row of each column.
template <class Element>
REGARD_SM90 void stage_values(const StageJob& job, const Tile& tile) {
  const auto& [problem, staged] = job;
  const Rows<Element> rows(problem, problem.v, problem.dim_v, tile);
  const auto chunk = static_cast<int>(threadIdx.x % 8);
  const auto column = static_cast<int>(threadIdx.x / 8 * piece_columns);
  Piece<Element> pieces[pieces_per_thread];
  unrolled<pieces_per_thread>([&](int place) {
    pieces[place] = rows.piece(pieces_per_thread * chunk + ByteFragment<tile_keys>::column_at(place), column);
  });
  auto* first =
      reinterpret_cast<uint4*>(staged.values + tile.index * staged.tile_bytes() + column * tile_keys);
  unrolled<piece_columns>([&](int k) {
    uint32_t word[4];
    if constexpr (std::is_same_v<Element, Float8>) {
      unrolled<4>([&](int n) {
        const auto of = [&](int key) { return pieces[4 * n + key].word[k / 4]; };
        word[n] = gather_bytes(of(0), of(1), of(2), of(3), k % 4);
      });
    } else {
      const uint32_t peak =
          __ldg(staged.value_peaks + staged.first_column(problem, tile.source.batch, tile.source.head) +
                column + k);
      const float factor = fast_reciprocal(unit_for(__uint_as_float(peak), largest_e4m3));
      unrolled<4>([&](int n) {
        const auto of = [&](int key) { return pieces[4 * n + key][k] * factor; };
        word[n] = pack_e4m3(of(0), of(1), of(2), of(3));
      });
    }
    first[8 * k + (chunk ^ k)] = {word[0], word[1], word[2], word[3]};
  });
}

// The first blocks find the means of k, and the rest the peaks of v. Those go through v backwards, so that
// `stage_tiles` finds its start still in L2.
template <class Element>
__global__ void __launch_bounds__(most_threads, 2) survey_tiles(const __grid_constant__ StageJob job) {
  await_earlier_kernels();
  if (blockIdx.x < job.sequence_heads()) {
    const auto number = static_cast<int32_t>(blockIdx.x);
    const int32_t heads = job.problem.kv_heads;
    find_key_mean<Element>(job, {job.problem, number / heads, number % heads});
  } else if (const Tile tile = find_tile(job, gridDim.x - 1 - blockIdx.x); tile.wanted()) {
    find_value_peaks<Element>(job, tile);
  }
}

template <class Element>
__global__ void __launch_bounds__(most_threads, 2) stage_tiles(const __grid_constant__ StageJob job) {
  await_earlier_kernels();
  const bool of_keys = blockIdx.x >= job.tiles();
  const Tile tile = find_tile(job, of_keys ? blockIdx.x - job.tiles() : blockIdx.x);
  if (!tile.wanted()) return;
  if (of_keys) {
    stage_keys<Element>(job, tile);
  } else {
    stage_values<Element>(job, tile);
  }
}

template <class Element>
void stage_as(const StageJob& job, arch::Launcher& launcher) {
  const int warps = job.staged.dim / warp_size;
  if constexpr (!std::is_same_v<Element, Float8>)
    launch<survey_tiles<Element>>(launcher, {job.sequence_heads() + job.tiles(), warps}, job);
  launch<stage_tiles<Element>>(launcher, {job.tiles() * (job.staged.has_keys ? 2 : 1), warps}, job);
}

}  // namespace

void stage(const Problem& problem, const Staged& staged, arch::Launcher& launcher) {
  const auto typed = problem.has_e4m3_queries()           ? stage_as<Float8>
                     : problem.q.dtype == DType::bfloat16 ? stage_as<BFloat16>
                                                          : stage_as<Float16>;
  typed({problem, staged}, launcher);
}

}  // namespace regard::hopper::eight_bit
