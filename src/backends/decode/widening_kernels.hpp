// Chooses the prompts of a batch, and copies the keys and values that they see from e4m3 to pages of q's
// type.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/gpu/search.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "semantics/sequence.hpp"

namespace regard::decode {

struct WideningParams {
  static constexpr int32_t page_size = 256;
  static constexpr int32_t block_keys = 32;

  Problem problem;
  int32_t least_queries = 0;  // of a prompt
  View k, v;
  Paging paging;
  int32_t* table = nullptr;         // that of `paging`
  int32_t* pages_before = nullptr;  // for each sequence, and one more
  // The queries of each sequence, in one of the two.
  int32_t* prompt_lengths = nullptr;
  int32_t* other_lengths = nullptr;

  REGARD_INLINE Interval keys_seen(const Sequence& sequence) const {
    return sequence.keys_seen(problem.band).of_any({0, sequence.queries.length});
  }
  // The entries of its table. A kernel's tiles may reach up to a page beyond what it sees.
  REGARD_INLINE Interval pages_of(const Sequence& sequence) const {
    const Interval seen = keys_seen(sequence);
    if (seen.empty()) return {};
    return {greater(seen.begin / page_size - 1, 0),
            lesser((seen.end - 1) / page_size + 1, (sequence.keys.length - 1) / page_size) + 1};
  }
  REGARD_INLINE int64_t blocks() const {
    return int64_t{paging.total_pages} * (page_size / block_keys) * problem.kv_heads;
  }
};

// One wave gives out the pages, for as long as they last.
template <class Arch>
struct ChoosePrompts : gpu::SmallKernel {
  using Params = WideningParams;

  REGARD_DEVICE static void run(const Params& params, int64_t /*block*/) {
    if (Arch::wave() != 0) return;
    const int32_t sequences = params.problem.batch;
    int64_t taken = 0;
    for (int64_t first = 0; first <= sequences; first += Arch::wave_size) {
      const int64_t batch = first + Arch::lane();
      const Sequence sequence =
          batch < sequences ? sequence_of(params.problem, static_cast<int32_t>(batch)) : Sequence{};
      const int32_t wanted = pages_wanted(params, sequence);
      const int64_t end = taken + arch::sum_up_to_lane<Arch>(wanted);
      taken = arch::shuffle_wide<Arch>(end, Arch::wave_size - 1);
      if (batch > sequences) continue;
      const int64_t pages = params.paging.total_pages;
      Arch::store(params.pages_before + batch, static_cast<int32_t>(lesser(end - wanted, pages)));
      if (batch == sequences) continue;
      const bool chosen = wanted > 0 && end <= pages;
      Arch::store(params.prompt_lengths + batch, chosen ? sequence.queries.length : 0);
      Arch::store(params.other_lengths + batch, chosen ? 0 : sequence.queries.length);
    }
  }

 private:
  // A prompt that would never fit wants none, so that those after it may have them.
  REGARD_DEVICE static int32_t pages_wanted(const Params& params, const Sequence& sequence) {
    if (sequence.queries.length < params.least_queries) return 0;
    const int32_t pages = params.pages_of(sequence).size();
    return pages <= params.paging.total_pages ? pages : 0;
  }
};

// A block fills some rows of one head of one page. Keys that no query sees become zeros.
template <class Arch>
struct WidenPages : gpu::SmallKernel {
  using Params = WideningParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const Problem& problem = params.problem;
    const Shape at = coordinates_in(
        {1, params.paging.total_pages, Params::page_size / Params::block_keys, problem.kv_heads}, block);
    const int32_t page = at.heads;
    if (page >= Arch::load(params.pages_before + problem.batch)) return;
    const int32_t batch = gpu::last_where(
        problem.batch, [&](int32_t n) { return Arch::load(params.pages_before + n) <= page; });
    const Sequence sequence = sequence_of(problem, batch);
    const Interval seen = params.keys_seen(sequence);
    const int32_t entry = params.pages_of(sequence).begin + page - Arch::load(params.pages_before + batch);
    if (at.rows == 0 && at.columns == 0 && Arch::thread() == 0)
      Arch::store(params.table + int64_t{batch} * params.paging.pages_per_sequence + entry, page);

    constexpr int lanes_per_key = waves * Arch::wave_size / Params::block_keys;
    const int32_t row = at.rows * Params::block_keys + Arch::thread() / lanes_per_key;
    const int64_t key = int64_t{entry} * Params::page_size + row;
    const bool is_seen = key >= seen.begin && key < seen.end;
    const Slot slot =
        is_seen ? slot_of(problem.paging, batch, sequence.keys, static_cast<int32_t>(key)) : Slot{};
    const auto widen = [&](const View& from, const View& to, int32_t dim) {
      const auto* source =
          reinterpret_cast<const uint64_t*>(from.at<uint8_t>(from.offset(slot.batch, at.columns, slot.row)));
      auto* target = reinterpret_cast<arch::Chunk*>(to.at<uint16_t>(to.offset(page, at.columns, row)));
      for (int n = Arch::thread() % lanes_per_key; n < dim / 8; n += lanes_per_key) {
        const uint64_t bytes = is_seen ? Arch::load(source + n) : 0;
        Arch::store(target + n, to.dtype == DType::float16 ? gpu::widen_chunk<Arch, Float16>(bytes)
                                                           : gpu::widen_chunk<Arch, BFloat16>(bytes));
      }
    };
    widen(problem.k, params.k, problem.dim);
    widen(problem.v, params.v, problem.dim_v);
  }
};

}  // namespace regard::decode
