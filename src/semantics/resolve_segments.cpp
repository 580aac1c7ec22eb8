#include "semantics/resolve_segments.hpp"

#include <algorithm>
#include <unordered_map>

namespace regard {
namespace {

struct Segment {
  int32_t number = 0;
  Run queries, keys;
};

using Segments = std::unordered_map<int64_t, Segment>;

// Calls `visit(index, segment)` for each token of a side that is not padding.
template <class Visit>
void for_each_token(const Side& side, int32_t batch, Segments& segments, Visit visit) {
  const int32_t length = span_of(side, batch).length;
  int64_t previous = 0;
  Segment* segment = nullptr;
  for (int32_t index = 0; index < length; ++index) {
    const int64_t id = side.segment_ids(batch, index);
    if (id == 0) continue;
    if (id != previous) {
      segment = &segments.try_emplace(id, Segment{static_cast<int32_t>(segments.size())}).first->second;
      previous = id;
    }
    visit(index, *segment);
  }
}

void extend(Run& run, int32_t index) { run = {run.empty() ? index : run.begin, index + 1}; }

}  // namespace

void resolve_segments(const Problem& problem, int32_t batch, std::span<SegmentToken> queries,
                      std::span<SegmentToken> keys) {
  Segments segments;
  for_each_token(problem.queries, batch, segments,
                 [](int32_t i, Segment& found) { extend(found.queries, i); });
  for_each_token(problem.keys, batch, segments, [](int32_t j, Segment& found) { extend(found.keys, j); });

  const auto resolve = [&](const Side& side, Role role, std::span<SegmentToken> tokens) {
    std::ranges::fill(tokens, SegmentToken{});
    for_each_token(side, batch, segments, [&](int32_t index, const Segment& found) {
      tokens[index] = resolve_token(problem, role, batch, index, found.number, found.queries, found.keys);
    });
  };
  resolve(problem.queries, Role::query, queries);
  resolve(problem.keys, Role::key, keys);
}

}  // namespace regard
