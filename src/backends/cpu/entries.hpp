// The batch entries of a call, and the padding between them.
#pragma once

#include <span>
#include <vector>

#include "backends/cpu/key_index.hpp"
#include "backends/cpu/threads.hpp"

namespace regard::cpu {

class Entries {
 public:
  // A call with no query at all has no entries.
  explicit Entries(const Problem& problem);
  Entries(const Entries&) = delete;
  Entries& operator=(const Entries&) = delete;

  std::span<const Entry> all() const { return entries_; }
  const KeyIndex& index_of(const Entry& entry) const { return indices_[entry.batch]; }
  int64_t total_queries() const { return total_queries_; }
  // Roughly the multiplications of forward.
  double work() const { return work_; }

 private:
  void resolve_all_segments(const Problem& problem, int64_t total_keys);

  std::vector<Entry> entries_;
  std::vector<KeyIndex> indices_;
  int64_t total_queries_ = 0;
  double work_ = 0;
  std::vector<SegmentToken> query_tokens_;
  std::vector<int32_t> key_segments_, key_positions_;
};

// Roughly the time that forward takes over one key-value head of an entry, in multiplications.
double work_of_head(const Problem& problem, const Entry& entry);

// These do nothing to a view that is not given.
void fill(const View& view, Shape shape, float value);
// Fills the rows that hold no token, in a view whose rows are numbered as those of `side`.
void fill_padding(const Threads& threads, const Problem& problem, const Side& side, const View& view,
                  int32_t heads, int32_t columns, float value);

}  // namespace regard::cpu
