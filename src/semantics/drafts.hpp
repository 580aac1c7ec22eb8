// The tree mask of speculative decoding. A sequence's new tokens are its queries and as many of its last
// keys, and `draft_mask` says which of them see which. It does not apply to a sequence that has more queries
// than the mask has rows.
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

  // The keys before the new tokens, which the mask never hides.
  REGARD_INLINE Interval cache() const { return {0, first_key_}; }

  // The query and the key count within the sequence.
  REGARD_INLINE bool hides(int32_t query, int32_t key) const {
    return key >= first_key_ && !mask_.flag(mask_.offset(batch_, 0, query, key - first_key_));
  }

 private:
  const View& mask_;
  int32_t batch_;
  int32_t first_key_;
};

}  // namespace regard
