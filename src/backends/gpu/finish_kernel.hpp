// The last kernel of a call that has index tensors. Its grid has three ranges of blocks, which
//   1. check the index values, and fill the results of each sequence that has a bad one with NaN;
//   2. write the padding, which is the rows that are no sequence's tokens;
//   3. merge the parts of split sequences, if a back end has left that to this kernel.
#pragma once

#include "backends/gpu/fault_search.hpp"
#include "backends/gpu/merge_kernel.hpp"
#include "backends/gpu/search.hpp"

namespace regard::gpu {

// One of the tensors that the call writes.
struct Result {
  View view;
  Shape shape;
  // Whether its rows are the tokens of the side `role`. If not, as in dbias, any sequence may add to any row.
  bool has_tokens = false;
  Role role = Role::query;
  bool chunked = false;
  float padding = 0;
};

struct FinishParams {
  static constexpr int most_results = 7;

  Problem problem;
  SequenceChecks checks;
  IndexFault* pending = nullptr;
  // Whether the checks may overlap attention. They may if some kernel was queued between this one and those
  // that wrote `checks`, since those must then have finished.
  bool checks_early = false;
  int32_t waves_per_sequence = 1;
  int32_t result_count = 0;
  Result results[most_results];
  int64_t checking_blocks = 0;
  int64_t padding_blocks[2] = {};  // by `Role`. A block takes as many rows as a wave has lanes
  MergeParams merge;

  REGARD_INLINE int64_t checking_waves() const { return int64_t{problem.batch} * waves_per_sequence; }
};

template <class Arch>
struct FinishResults : SmallKernel {
  using Params = FinishParams;
  static constexpr int resident_blocks = merging_blocks;
  static constexpr bool waits_itself = true;

  // With `checks_early`, a block waits for attention only if it has results to write. Block 0 always waits,
  // so that this kernel cannot end before attention does.
  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    if (!params.checks_early) Arch::wait_for_earlier_kernels();
    finish(params, block);
    if (block == 0) Arch::wait_for_earlier_kernels();
  }

 private:
  static constexpr float not_a_number = __builtin_nanf("");

  REGARD_DEVICE static void finish(const Params& params, int64_t block) {
    if (block < params.checking_blocks) return check(params, block * waves + Arch::wave());
    block -= params.checking_blocks;
    const auto [of_queries, of_keys] = params.padding_blocks;
    if (block >= of_queries + of_keys) return merge(params, block - of_queries - of_keys);
    pad(params, block < of_queries ? Role::query : Role::key,
        block < of_queries ? block : block - of_queries);
  }

  REGARD_DEVICE static FaultSearch<Arch> faults_of(const Params& params, int32_t batch) {
    return {params.problem, params.checks, batch};
  }

  // A sequence at fault must not be merged, or the merged rows would race with its NaNs. Usually every check
  // has passed by the time that attention ends. If not, each wave here checks its own sequence again.
  REGARD_DEVICE static void merge(const Params& params, int64_t block) {
    Arch::wait_for_earlier_kernels();
    const uint64_t passed = Arch::load(params.merge.parts.checks_passed);
    MergeParts<Arch>::merge(params.merge, static_cast<int32_t>(block), [&](int32_t batch) {
      return Arch::any(passed == static_cast<uint64_t>(params.checking_waves())) ||
             !Arch::any(static_cast<bool>(faults_of(params, batch).in_share(0, 1)));
    });
  }

  // ---- Faults ----

  REGARD_DEVICE static void check(const Params& params, int64_t task) {
    const Problem& problem = params.problem;
    if (task >= params.checking_waves()) return;
    const auto batch = static_cast<int32_t>(task / params.waves_per_sequence);
    const auto share = static_cast<int32_t>(task % params.waves_per_sequence);
    const IndexFault fault = faults_of(params, batch).in_share(share, params.waves_per_sequence);
    const auto finders = Arch::ballot(static_cast<bool>(fault));
    if (finders == 0) {
      if (params.merge.blocks > 0 && Arch::lane() == 0)
        Arch::atomic_add(params.merge.parts.checks_passed, uint64_t{1});
      return;
    }
    Arch::wait_for_earlier_kernels();
    if (Arch::lane() == Arch::lowest(finders)) store_fault<Arch>(params.pending, fault);

    REGARD_NO_UNROLL
    for (int n = 0; n < params.result_count; ++n) {
      const Result& result = params.results[n];
      const Span rows =
          result.has_tokens ? span_of(side_of(problem, result.role), batch) : Span{0, result.shape.rows};
      REGARD_NO_UNROLL
      for (int32_t row = 0; row < rows.length; ++row)
        fill_row(result, batch, rows.first_row + row, not_a_number, Arch::lane(), Arch::wave_size);
    }
  }

  // ---- Padding ----

  REGARD_DEVICE static void pad(const Params& params, Role role, int64_t block) {
    const Problem& problem = params.problem;
    const Side& side = side_of(problem, role);
    const int32_t groups = ceil_div(side.capacity, Arch::wave_size);
    const auto entry = static_cast<int32_t>(block / groups);
    const auto first_row = static_cast<int32_t>(block % groups * Arch::wave_size);
    const int64_t row = int64_t{first_row} + Arch::lane();

    bool is_padding = row < side.capacity;
    bool at_fault = false;
    if (problem.batch > 0) {
      const auto starts_by_then = [&](int32_t batch) { return side.offsets(batch) <= row; };
      const int32_t sequence = side.packed() ? last_where(problem.batch, starts_by_then) : entry;
      const Span span = span_of(side, sequence);
      is_padding &= row < span.first_row || row - span.first_row >= span.length;
      // Rows that a bad length leaves out are not known to be padding.
      at_fault = is_padding && faults_of(params, sequence).at_once();
    }
    const auto faulty_rows = Arch::ballot(at_fault);
    for (auto rows = Arch::ballot(is_padding); rows != 0; rows &= rows - 1) {
      Arch::wait_for_earlier_kernels();
      const int lane = Arch::lowest(rows);
      REGARD_NO_UNROLL
      for (int n = 0; n < params.result_count; ++n) {
        const Result& result = params.results[n];
        if (!result.has_tokens || result.role != role) continue;
        fill_row(result, entry, first_row + lane,
                 (faulty_rows >> lane & 1) != 0 ? not_a_number : result.padding, Arch::thread(),
                 waves * Arch::wave_size);
      }
    }
  }

  // Fills one row under every head. The work is shared among `threads` threads, of which this is `thread`.
  REGARD_DEVICE static void fill_row(const Result& result, int32_t entry, int32_t row, float value,
                                     int thread, int threads) {
    const View& view = result.view;
    // In every type, a word of zeros is 0 and one of ones is NaN.
    const bool chunked = result.chunked && value != -infinity;
    const uint32_t word = value == 0 ? 0 : ~0U;
    const int width = chunked ? arch::Chunk::bytes / size_of(view.dtype) : 1;
    const int pieces = result.shape.columns / width;
    for (int64_t n = thread; n < int64_t{result.shape.heads} * pieces; n += threads) {
      const int64_t offset = view.offset(entry, n / pieces, row, n % pieces * width);
      if (chunked) {
        Arch::store(reinterpret_cast<arch::Chunk*>(view.at<char>(offset * size_of(view.dtype))),
                    {{word, word, word, word}});
      } else {
        store_float<Arch>(view, offset, value);
      }
    }
  }
};

}  // namespace regard::gpu
