// A tree of drafts: `draft_mask` says which of a sequence's new tokens each of them sees. The new tokens are
// its queries, and as many keys at its end. A sequence with more queries than the mask has rows is no tree.
#pragma once

#include "semantics/sequence.hpp"

namespace regard {

class DraftTree {
 public:
  REGARD_INLINE DraftTree(const Problem& problem, int32_t batch, const Sequence& sequence)
      : mask_(problem.draft_mask),
        batch_(batch),
        first_key_(sequence.queries.length <= problem.most_drafts
                       ? sequence.keys.length - sequence.queries.length
                       : INT32_MAX) {}

  // The keys that it leaves visible to every query.
  REGARD_INLINE Interval cache() const { return {0, first_key_}; }

  // For a query and a key of the sequence.
  REGARD_INLINE bool hides(int32_t query, int32_t key) const {
    return key >= first_key_ && !mask_.flag(mask_.offset(batch_, 0, query, key - first_key_));
  }

 private:
  const View& mask_;
  int32_t batch_;
  int32_t first_key_;
};

}  // namespace regard
