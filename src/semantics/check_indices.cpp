#include "semantics/check_indices.hpp"

#include <unordered_set>

#include "base/error.hpp"
#include "semantics/sequence.hpp"

namespace regard {
namespace {

// One side, with the ending of its arguments' names.
struct NamedSide {
  const Side& side;
  const char* suffix;
};

void check_offsets(NamedSide named, int32_t batch_size) {
  int64_t previous = 0;
  for (int64_t entry = 0; entry <= batch_size; ++entry) {
    const int64_t offset = named.side.offsets(entry);
    if (offset < previous || offset > named.side.capacity) {
      fail(REGARD_INVALID_VALUE, "cu_seqlens", named.suffix, "[", entry, "] is ", offset,
           ", but must be from ", previous, " to ", named.side.capacity,
           ": offsets never fall, nor pass the last token");
    }
    previous = offset;
  }
}

int32_t checked_length(NamedSide named, int32_t batch) {
  const int32_t room = span_of(named.side, batch).room;
  const int64_t length = named.side.lengths.given() ? named.side.lengths(batch) : room;
  if (length < 0 || length > room) {
    fail(REGARD_INVALID_VALUE, "seqlens", named.suffix, "[", batch, "] is ", length,
         ", but must be from 0 to ", room);
  }
  return static_cast<int32_t>(length);
}

void check_pages(const Paging& paging, int32_t batch, int32_t length) {
  for (int32_t entry = 0; entry < ceil_div(length, paging.page_size); ++entry) {
    const int64_t page = paging.table(batch, entry);
    if (page < 0 || page >= paging.total_pages) {
      fail(REGARD_INVALID_VALUE, "page_table[", batch, ", ", entry, "] is ", page,
           ", but must number one of k's ", paging.total_pages, " pages");
    }
  }
}

void check_runs(NamedSide named, int32_t batch, int32_t length) {
  std::unordered_set<int64_t> begun;
  int64_t previous = 0;
  for (int32_t index = 0; index < length; ++index) {
    const int64_t id = named.side.segment_ids(batch, index);
    if (id != previous && id != 0 && !begun.insert(id).second) {
      fail(REGARD_INVALID_VALUE, "segment_ids", named.suffix, "[", batch, ", ", index, "] is ", id,
           ", which starts a second run of that id, but with causal, window or alibi_slopes each id must "
           "form ",
           "one run, unless segment_pos_q and segment_pos_kv are given");
    }
    previous = id;
  }
}

void check_positions(NamedSide named, int32_t batch, int32_t length) {
  for (int32_t index = 0; index < length; ++index) {
    const int64_t position = named.side.positions(batch, index);
    if ((position < INT32_MIN || position > INT32_MAX) && named.side.segment_ids(batch, index) != 0) {
      fail(REGARD_INVALID_VALUE, "segment_pos", named.suffix, "[", batch, ", ", index, "] is ", position,
           ", but must fit in int32");
    }
  }
}

void check_side(const Problem& problem, NamedSide named, const Paging& paging) {
  if (!named.side.ragged() && !problem.segmented()) return;
  if (named.side.packed()) check_offsets(named, problem.batch);
  for (int32_t batch = 0; batch < problem.batch; ++batch) {
    const int32_t length = checked_length(named, batch);
    if (paging.given()) check_pages(paging, batch, length);
    if (length > named.side.max_length) {
      fail(REGARD_INVALID_VALUE, "by ", named.side.lengths.given() ? "seqlens" : "cu_seqlens", named.suffix,
           " sequence ", batch, " has ", length,
           " tokens, but bias, mask and segments must cover the longest ", "sequence, and one covers only ",
           named.side.max_length);
    }
    if (problem.segments_are_runs()) check_runs(named, batch, length);
    if (named.side.positions.given()) check_positions(named, batch, length);
  }
}

}  // namespace

void check_indices(const Problem& problem) {
  check_side(problem, {problem.queries, "_q"}, {});
  check_side(problem, {problem.keys, "_kv"}, problem.paging);
}

}  // namespace regard
