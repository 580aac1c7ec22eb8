#include "semantics/check_indices.hpp"

#include <unordered_set>

#include "base/error.hpp"

namespace regard {
namespace {

// How the names of a side's arguments end.
const char* suffix_of(Role role) { return role == Role::query ? "_q" : "_kv"; }

constexpr const char* offset_rule = "offsets never fall, nor pass the last token";
constexpr const char* coverage_rule =
    "block_indices, bias, mask and segments must cover the longest sequence";
constexpr const char* run_rule =
    "with causal, window or alibi_slopes each id must form one run, unless segment_pos_q and segment_pos_kv "
    "are given";
constexpr const char* block_rule = "each row must list blocks of keys that exist, rising, and then only -1";
constexpr const char* block_mask_rule = "must be -1 or number one of block_masks";

class SideChecker {
 public:
  SideChecker(const Problem& problem, Role role)
      : problem_(problem), role_(role), side_(side_of(problem, role)), suffix_(suffix_of(role)) {}

  void check_offsets() const {
    int64_t previous = 0;
    for (int64_t entry = 0; side_.packed() && entry <= problem_.batch; ++entry) {
      const int64_t offset = side_.offsets(entry);
      if (offset < previous || offset > side_.capacity) {
        fail(REGARD_INVALID_VALUE, "cu_seqlens", suffix_, "[", entry, "] is ", offset, ", but must be from ",
             previous, " to ", side_.capacity, ": ", offset_rule);
      }
      previous = offset;
    }
  }

  void check_length(int32_t batch) const {
    const IndexFault fault = length_fault(side_, role_, batch);
    if (fault.rule() == Rule::length) {
      fail(REGARD_INVALID_VALUE, "seqlens", suffix_, "[", batch, "] is ", side_.lengths(batch),
           ", but must be from 0 to ", span_of(side_, batch).room);
    }
    if (role_ == Role::key && problem_.paging.given()) check_pages(batch);
    if (fault.rule() == Rule::coverage)
      fail(REGARD_INVALID_VALUE, describe(fault), ", and one covers only ", side_.max_length);
    if (fault) fail(REGARD_INVALID_VALUE, describe(fault));
  }

  // Returns whether the sequence has id 0.
  bool check_segments(int32_t batch) const {
    std::unordered_set<int64_t> begun;
    int64_t previous = 0;
    bool has_padding = false;
    const int32_t length = span_of(side_, batch).length;
    for (int32_t index = 0; index < length; ++index) {
      const int64_t id = side_.segment_ids(batch, index);
      has_padding |= id == 0;
      if (id != 0 && id != previous && problem_.segments_are_runs() && !begun.insert(id).second) {
        fail(REGARD_INVALID_VALUE, "segment_ids", suffix_, "[", batch, ", ", index, "] is ", id,
             ", which starts a second run of that id, but ", run_rule);
      }
      if (id != 0 && side_.positions.given() && !is_position(side_.positions(batch, index))) {
        fail(REGARD_INVALID_VALUE, "segment_pos", suffix_, "[", batch, ", ", index, "] is ",
             side_.positions(batch, index), ", but must fit in int32");
      }
      previous = id;
    }
    return has_padding;
  }

 private:
  void check_pages(int32_t batch) const {
    const Paging& paging = problem_.paging;
    const auto pages = ceil_div<int64_t>(side_.lengths(batch), paging.page_size);
    for (int64_t entry = 0; entry < pages; ++entry) {
      if (is_page(paging, paging.table(batch, entry))) continue;
      fail(REGARD_INVALID_VALUE, "page_table[", batch, ", ", entry, "] is ", paging.table(batch, entry),
           ", but must number one of k's ", paging.total_pages, " pages");
    }
  }

  const Problem& problem_;
  Role role_;
  const Side& side_;
  const char* suffix_;
};

void check_blocks(const Problem& problem, int32_t batch, int32_t head, int32_t query_block) {
  const BlockRow row(problem, batch, head, query_block);
  for (int32_t entry = 0; entry < problem.blocks.width; ++entry) {
    const IndexFault fault = block_fault(problem, batch, row, entry);
    if (!fault) continue;
    const std::string place = sentence('[', batch, ", ", head, ", ", query_block, ", ", entry, "] is ");
    if (fault.rule() == Rule::block)
      fail(REGARD_INVALID_VALUE, "block_indices", place, row.given_block(entry), ", but ", block_rule);
    fail(REGARD_INVALID_VALUE, "block_mask_indices", place, row.given_mask(entry), ", but ", block_mask_rule,
         ", of which there are ", problem.blocks.mask_count);
  }
}

void check_blocks(const Problem& problem, int32_t batch) {
  const BlockSparsity& blocks = problem.blocks;
  const bool by_head = blocks.indices.head_stride != 0 || blocks.mask_indices.head_stride != 0;
  const int32_t rows = ceil_div(span_of(problem.queries, batch).length, sparse_block_tokens);
  for (int32_t head = 0; head < (by_head ? problem.heads : lesser(problem.heads, 1)); ++head) {
    for (int32_t row = 0; row < rows; ++row) check_blocks(problem, batch, head, row);
  }
}

}  // namespace

void check_indices(const Problem& problem) {
  if (!problem.has_indices()) return;
  const SideChecker queries(problem, Role::query);
  const SideChecker keys(problem, Role::key);
  queries.check_offsets();
  keys.check_offsets();
  for (int32_t batch = 0; batch < problem.batch; ++batch) {
    queries.check_length(batch);
    keys.check_length(batch);
    if (problem.blocks.given()) check_blocks(problem, batch);
    if (!problem.segmented()) continue;
    const bool padded_queries = queries.check_segments(batch);
    if (const IndexFault fault = padding_fault(problem, batch, padded_queries, keys.check_segments(batch)))
      fail(REGARD_INVALID_VALUE, describe(fault));
  }
}

std::string describe(IndexFault fault) {
  const char* suffix = suffix_of(fault.role());
  const std::string sequence = sentence("sequence ", fault.sequence(),
                                        fault.sequence() == IndexFault::last_sequence ? " or later" : "");
  const bool saturated = fault.value() == INT32_MIN || fault.value() == INT32_MAX;
  const std::string holds =
      sentence(" holds ", fault.value(), saturated ? " or beyond" : "", " for ", sequence, ", but ");
  switch (fault.rule()) {
    case Rule::offset:
      return sentence("cu_seqlens", suffix, holds, offset_rule, ", nor change while a work list is reused");
    case Rule::length:
      return sentence("seqlens", suffix, holds,
                      "must be from 0 to the tokens that the sequence has room for");
    case Rule::coverage:
      return sentence("by cu_seqlens", suffix, " or seqlens", suffix, ' ', sequence, " has ", fault.value(),
                      " tokens, but ", coverage_rule);
    case Rule::packed_reading:
      return sentence(
          "mask or bias is as long as all the packed tokens, but with thd both are indexed by place within a "
          "sequence, and by cu_seqlens",
          suffix, ' ', sequence, " starts at ", fault.value(),
          ": give [batch, heads, longest, longest], or a part that broadcasts to that");
    case Rule::page:
      return sentence("page_table", holds, "must number one of k's pages");
    case Rule::run:
      return sentence("segment_ids", suffix, " starts a second run of id ", fault.value(), " in ", sequence,
                      ", but ", run_rule);
    case Rule::position:
      return sentence("segment_pos", suffix, holds, "must fit in int32");
    case Rule::block:
      return sentence("block_indices", holds, block_rule);
    case Rule::block_mask:
      return sentence("block_mask_indices", holds, block_mask_rule);
    case Rule::new_offset:
      return sentence("cu_seqlens", holds, offset_rule);
    case Rule::room:
      return sentence("seqlens_kv", holds, "must be from 0 to the cache's capacity less the new tokens");
    case Rule::slot:
      return sentence("slots", holds, "must be -1 or number one of k_cache's slots");
    case Rule::angle:
      return sentence("positions or seqlens_kv", holds,
                      "cos and sin must cover that position and the new tokens'");
    default:
      return sentence(
          "align is not given, and in ", sequence, " only segment_ids", suffix,
          " has padding, for as many queries as keys: for a right-padded batch give id 0 on both sides or "
          "align top_left, and for queries that end with the keys give align bottom_right");
  }
}

}  // namespace regard
