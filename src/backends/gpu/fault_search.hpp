// Looks for a bad index value in one sequence. Several waves may share the search of its page table and its
// block lists.
#pragma once

#include "backends/gpu/offsets_kernel.hpp"
#include "backends/gpu/segment_kernels.hpp"

namespace regard::gpu {

// What the kernels before attention leave for the checks.
struct SequenceChecks {
  OffsetsParams::Offsets offsets[2];  // by `Role`
  const SegmentFindings* segments = nullptr;
  int64_t kernels = 0;  // `Launcher::kernels_started` once those were queued
};

// A wave reads this many entries of a table at once.
inline constexpr int32_t pages_per_round = 256;

// The number of heads that have block lists of their own: all, 1 if they share them, or 0 with no lists.
REGARD_INLINE int32_t listed_heads(const Problem& problem) {
  const BlockSparsity& blocks = problem.blocks;
  if (!blocks.given()) return 0;
  return (blocks.indices.head_stride | blocks.mask_indices.head_stride) != 0 ? problem.heads
                                                                             : lesser(problem.heads, 1);
}

template <class Arch>
class FaultSearch {
 public:
  REGARD_DEVICE FaultSearch(const Problem& problem, const SequenceChecks& checks, int32_t batch)
      : problem_(problem), checks_(checks), batch_(batch) {}

  // Checks the rules that need no search: offsets, lengths and segments.
  REGARD_DEVICE IndexFault at_once() const {
    if (const IndexFault fault = of_side(Role::query)) return fault;
    if (const IndexFault fault = of_side(Role::key)) return fault;
    if (!problem_.segmented()) return {};
    const SegmentFindings found = Arch::load(checks_.segments + batch_);
    return found.fault ? found.fault
                       : padding_fault(problem_, batch_, found.padded[0] != 0, found.padded[1] != 0);
  }

  // This lane's finding, where `waves` waves share the search. A bad length may cause other faults, so then
  // only that is reported.
  REGARD_DEVICE IndexFault in_share(int32_t wave, int32_t waves) const {
    if (const IndexFault fault = at_once()) return wave == 0 ? fault : IndexFault{};
    if (const IndexFault fault = in_pages(wave, waves)) return fault;
    return in_blocks(wave, waves);
  }

 private:
  REGARD_DEVICE IndexFault of_side(Role role) const {
    const Side& side = side_of(problem_, role);
    for (int64_t end = batch_; side.packed() && end <= int64_t{batch_} + 1; ++end) {
      const OffsetsParams::Offsets& offsets = checks_.offsets[static_cast<int>(role)];
      if (!offsets.is_sound(end)) return {Rule::offset, role, batch_, offsets.given(end)};
    }
    return length_fault(side, role, batch_);
  }

  REGARD_DEVICE IndexFault in_pages(int32_t wave, int32_t waves) const {
    const Paging& paging = problem_.paging;
    if (paging.pages_per_sequence == 0) return {};
    const int32_t entries = ceil_div(span_of(problem_.keys, batch_).length, paging.page_size);
    IndexFault fault;
    REGARD_NO_UNROLL
    for (int64_t first = int64_t{wave} * pages_per_round; first < entries;
         first += int64_t{waves} * pages_per_round) {
      REGARD_UNROLL
      for (int n = 0; n < pages_per_round; n += Arch::wave_size) {
        const int64_t page = paging.table(batch_, lesser<int64_t>(first + n + Arch::lane(), entries - 1));
        if (!is_page(paging, page)) fault = {Rule::page, Role::key, batch_, page};
      }
    }
    return fault;
  }

  REGARD_DEVICE IndexFault in_blocks(int32_t wave, int32_t waves) const {
    if (!problem_.blocks.given()) return {};
    const int32_t rows = ceil_div(span_of(problem_.queries, batch_).length, sparse_block_tokens);
    REGARD_NO_UNROLL
    for (int64_t n = wave; n < int64_t{listed_heads(problem_)} * rows; n += waves) {
      const BlockRow row(problem_, batch_, static_cast<int32_t>(n / rows), static_cast<int32_t>(n % rows));
      REGARD_NO_UNROLL
      for (int64_t entry = Arch::lane(); entry < problem_.blocks.width; entry += Arch::wave_size) {
        if (const IndexFault fault = block_fault(problem_, batch_, row, static_cast<int32_t>(entry)))
          return fault;
      }
    }
    return {};
  }

  const Problem& problem_;
  const SequenceChecks& checks_;
  int32_t batch_;
};

}  // namespace regard::gpu
