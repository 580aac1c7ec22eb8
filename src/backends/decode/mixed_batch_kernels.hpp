// The two small kernels of mixed_batch.hpp. One sorts a batch into prompts and other sequences. The other
// copies the keys and values that the prompts see from e4m3 to pages of q's type.
#pragma once

#include "backends/gpu/divisor.hpp"
#include "backends/gpu/elements.hpp"
#include "backends/gpu/search.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "semantics/sequence.hpp"

namespace regard::decode {

struct MixedBatch {
  static constexpr int32_t page_size = 256;
  static constexpr int32_t pieces_per_page = 16;
  static constexpr int widening_blocks = 8;  // on a multiprocessor

  struct Widened {
    View view;
    gpu::Divisor chunks_per_row;
  };

  Problem problem;
  int32_t least_queries = 0;  // of a prompt
  // A sequence has its number of queries in one of these arrays, and 0 in the other.
  int32_t* prompt_lengths = nullptr;
  int32_t* other_lengths = nullptr;

  // The widened cache, if there is one.
  Widened k, v;
  Paging paging;
  int32_t* table = nullptr;         // the same memory as `paging.table`, but writable
  int32_t* pages_before = nullptr;  // [batch + 1]: the first page of each sequence
  int64_t blocks = 0;

  REGARD_INLINE Interval keys_seen(const Sequence& sequence) const {
    return sequence.keys_seen(problem.band).of_any({0, sequence.queries.length});
  }
  // The entries of the widened page table that a sequence needs. There is a spare page at each end, since a
  // kernel's tiles may reach beyond the keys that are seen.
  REGARD_INLINE Interval pages_of(const Sequence& sequence) const {
    const Interval seen = keys_seen(sequence);
    if (seen.empty()) return {};
    return {greater(seen.begin / page_size - 1, 0),
            lesser((seen.end - 1) / page_size + 1, (sequence.keys.length - 1) / page_size) + 1};
  }
};

// One wave picks the prompts. When widening, it gives them pages in the batch's order until the pages run
// out.
template <class Arch>
struct ChoosePrompts : gpu::SmallKernel {
  using Params = MixedBatch;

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
      if (params.paging.given())
        Arch::store(params.pages_before + batch, static_cast<int32_t>(lesser(end - wanted, pages)));
      if (batch == sequences) continue;
      const bool chosen = params.paging.given() ? wanted > 0 && end <= pages
                                                : sequence.queries.length >= params.least_queries;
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

// A block fills a few rows of a page at a time, under every head. Keys that no query sees become zeros.
template <class Arch>
struct WidenPages : gpu::SmallKernel {
  using Params = MixedBatch;
  static constexpr int resident_blocks = Params::widening_blocks;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int64_t pages = Arch::load(params.pages_before + params.problem.batch);
    REGARD_NO_UNROLL
    for (; block < pages * Params::pieces_per_page; block += params.blocks) {
      fill(params, static_cast<int32_t>(block / Params::pieces_per_page),
           static_cast<int32_t>(block % Params::pieces_per_page) * piece_keys +
               Arch::thread() / lanes_per_key);
    }
  }

 private:
  static constexpr int piece_keys = Params::page_size / Params::pieces_per_page;
  static constexpr int lanes_per_key = waves * Arch::wave_size / piece_keys;

  REGARD_DEVICE static void fill(const Params& params, int32_t page, int32_t row) {
    const Problem& problem = params.problem;
    const int32_t batch = gpu::last_where(
        problem.batch, [&](int32_t n) { return Arch::load(params.pages_before + n) <= page; });
    const Sequence sequence = sequence_of(problem, batch);
    const Interval seen = params.keys_seen(sequence);
    const int32_t entry = params.pages_of(sequence).begin + page - Arch::load(params.pages_before + batch);
    if (row == 0 && Arch::thread() == 0)
      Arch::store(params.table + int64_t{batch} * params.paging.pages_per_sequence + entry, page);

    const int64_t key = int64_t{entry} * Params::page_size + row;
    const bool is_seen = key >= seen.begin && key < seen.end;
    const Slot slot =
        is_seen ? slot_of(problem.paging, batch, sequence.keys, static_cast<int32_t>(key)) : Slot{};
    REGARD_NO_UNROLL
    for (int n = 0; n < 2; ++n)
      widen_key(n == 0 ? problem.k : problem.v, slot, is_seen, n == 0 ? params.k : params.v, {page, row},
                problem.kv_heads);
  }

  // Widens one token under every head. Each round issues all its loads before it uses the first.
  REGARD_DEVICE static void widen_key(const View& from, Slot slot, bool is_seen, const Params::Widened& to,
                                      Slot place, int32_t heads) {
    constexpr int at_once = 8;
    constexpr int columns = gpu::Elements<uint16_t>::count;
    const int32_t chunks = heads * to.chunks_per_row.value();
    const auto* source = from.at<uint8_t>(from.offset(slot.batch, 0, slot.row));
    auto* target = to.view.at<uint16_t>(to.view.offset(place.batch, 0, place.row));
    const auto offset_of = [&](const View& view, int32_t chunk) {
      return chunk / to.chunks_per_row * view.head_stride + chunk % to.chunks_per_row * columns;
    };
    REGARD_NO_UNROLL
    for (int32_t first = Arch::thread() % lanes_per_key; first < chunks; first += at_once * lanes_per_key) {
      uint64_t bytes[at_once] = {};
      REGARD_UNROLL
      for (int n = 0; n < at_once; ++n) {
        if (const int32_t chunk = first + n * lanes_per_key; is_seen && chunk < chunks)
          bytes[n] = Arch::load(reinterpret_cast<const uint64_t*>(source + offset_of(from, chunk)));
      }
      REGARD_UNROLL
      for (int n = 0; n < at_once; ++n) {
        const int32_t chunk = first + n * lanes_per_key;
        if (chunk >= chunks) break;
        Arch::store(reinterpret_cast<arch::Chunk*>(target + offset_of(to.view, chunk)),
                    to.view.dtype == DType::float16 ? gpu::widen_chunk<Arch, Float16>(bytes[n])
                                                    : gpu::widen_chunk<Arch, BFloat16>(bytes[n]));
      }
    }
  }
};

}  // namespace regard::decode
