// Tells a prefetcher which parts of a call's tensors come next. None of this reads them or changes a result.
#pragma once

#include "backends/cpu/tasks.hpp"

namespace regard::cpu {

// Queue rows of a view that is numbered as q is, or as k is.
void expect_queries(Prefetcher& ahead, const Entry& entry, const View& view, int32_t columns,
                    const Panel& rows);
void expect_keys(Prefetcher& ahead, const Problem& problem, const Entry& entry, const View& view,
                 int32_t columns, Interval kv_heads, Interval keys);

void expect_k_and_v(Prefetcher& ahead, const Problem& problem, const Entry& entry, Interval kv_heads,
                    Interval keys);

// Part of a view with a column for each key: the bias, its gradient, or the mask.
void expect_pairs(Prefetcher& ahead, const Entry& entry, const View& view, const Panel& rows, Interval keys);

}  // namespace regard::cpu
