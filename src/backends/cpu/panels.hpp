// The rows of a tile: how an entry's queries and heads are cut into panels.
#pragma once

#include "backends/cpu/tiles.hpp"

namespace regard::cpu {

// Queries of one head; or, where a sequence is short, all of its queries for several heads of a group.
struct Panel {
  Interval heads, queries;

  REGARD_INLINE int rows() const { return heads.size() * queries.size(); }

  template <class Visit>
  REGARD_INLINE void for_each_row(Visit visit) const {
    int row = 0;
    for (int32_t head = heads.begin; head < heads.end; ++head) {
      for (int32_t i = queries.begin; i < queries.end; ++i) visit(row++, head, i);
    }
  }
};

// Consecutive panels. A task keeps them in the cache while the keys stream past.
struct Panels {
  int64_t first = 0;
  int32_t count = 0;
};

// Cuts the rows of one key-value head into panels, which are numbered by queries and then by heads.
class PanelGrid {
 public:
  REGARD_INLINE PanelGrid(int32_t queries, int32_t group, int most_rows)
      : queries_(queries),
        group_(group),
        panel_queries_(clamped(queries, 1, most_rows)),
        panel_heads_(lesser(most_rows / panel_queries_, group)),
        across_heads_(ceil_div(group, panel_heads_)) {}

  REGARD_INLINE int rows() const { return panel_queries_ * panel_heads_; }
  REGARD_INLINE int64_t count() const { return first_from(queries_); }

  // The first panel that has no query before this one.
  REGARD_INLINE int64_t first_from(int32_t query) const {
    return int64_t{ceil_div(lesser(query, queries_), panel_queries_)} * across_heads_;
  }

  REGARD_INLINE Panel panel(int32_t kv_head, int64_t number) const {
    const Interval members = part_of({0, group_}, panel_heads_, static_cast<int32_t>(number % across_heads_));
    return {{kv_head * group_ + members.begin, kv_head * group_ + members.end},
            part_of({0, queries_}, panel_queries_, static_cast<int32_t>(number / across_heads_))};
  }

  // All the heads and queries that these panels have, for these key-value heads.
  REGARD_INLINE Panel bounds(Interval kv_heads, Panels panels) const {
    const Panel first = panel(kv_heads.begin, panels.first);
    const Panel last = panel(kv_heads.end - 1, panels.first + panels.count - 1);
    if (first.queries.begin == last.queries.begin) return {hull(first.heads, last.heads), first.queries};
    return {{kv_heads.begin * group_, kv_heads.end * group_}, hull(first.queries, last.queries)};
  }

 private:
  int32_t queries_, group_, panel_queries_, panel_heads_, across_heads_;
};

}  // namespace regard::cpu
