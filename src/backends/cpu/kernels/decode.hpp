// Forward for a few queries, which memory limits. It reads k and v once, in place, a strip of keys at a time
// for all heads of the task: for the usual layouts of a cache that is the order of the addresses.
#pragma once

#include "backends/cpu/kernels/softmax.hpp"
#include "backends/cpu/kernels/thin_products.hpp"

namespace regard::cpu::REGARD_ISA {

class Decode {
 public:
  Decode(const Call& call, const ForwardTask& task, Prefetcher& ahead)
      : problem_(call.problem),
        task_(task),
        entry_(*task.entry),
        ahead_(ahead),
        softmax_(scratch_, call, task),
        rows_(softmax_.panel_rows()),
        scores_(scratch_, problem_, entry_, rows_, block_keys),
        k_rows_(scratch_, problem_.k, problem_.dim),
        v_rows_(scratch_, problem_.v, problem_.dim_v),
        x_(take_matrix<float>(scratch_, softmax_.panels() * rows_, block_keys)),
        seen_(scratch_.take<Interval>(softmax_.panels())) {}

  void run() {
    for (int n = 0; n < softmax_.panels(); ++n) {
      softmax_.pack_queries(softmax_[n]);
      softmax_.clear_values(softmax_[n]);
    }
    for (int32_t n = 0; n < task_.blocks.count; ++n) attend_block(task_.blocks[n]);
    softmax_.finish();
  }

 private:
  static constexpr int block_keys = max_block_keys;
  static constexpr int strip_keys = 16;

  // Each key-value head has one panel. Column 0 of its scores is the first key that it sees in the block.
  Matrix<float> scores_of(int n) const { return x_.from(n * rows_); }

  void attend_block(Interval block) {
    Interval keys;
    for (int n = 0; n < softmax_.panels(); ++n) {
      seen_[n] = scores_.trim(softmax_[n].bounded, block).keys;
      keys = hull(keys, seen_[n]);
    }
    for_each_strip(problem_.k, k_rows_, keys, [&](int n, int column, const Strip& k) {
      dot_keys(softmax_[n].q, rows_, k, scores_.scale(softmax_[n].bounded.panel),
               scores_of(n).from(0, column), ahead_);
    });
    for (int n = 0; n < softmax_.panels(); ++n) weigh(n, block);
    for_each_strip(problem_.v, v_rows_, keys, [&](int n, int column, const Strip& v) {
      add_weighted_values(as_words(scores_of(n)).from(0, words_for(column)), rows_, v, softmax_[n].values,
                          ahead_);
    });
  }

  // Calls `step(n, column, strip)` with what panel n sees of each strip, and where in its scores that starts.
  template <class Step>
  void for_each_strip(const View& view, Rows& rows, Interval keys, Step step) {
    const Interval strips = keys.tiles_touched(strip_keys);
    for (int32_t number = strips.begin; number < strips.end; ++number) {
      const Interval strip = part_of(keys, strip_keys, number);
      expect_keys(ahead_, problem_, entry_, view, rows.columns(), task_.kv_heads,
                  part_of(task_.keys, strip_keys, number + 1));
      rows.list_keys(problem_.paging, entry_, task_.kv_heads.begin, strip);
      // The first head's addresses serve the others at an offset, unless the products, which read four rows
      // at a time, would reach the rows of zeros after the last.
      const bool shifts = rows.in_place() && strip.size() % 4 == 0;
      for (int n = 0; n < softmax_.panels(); ++n) {
        const Interval seen = seen_[n] & strip;
        if (seen.empty()) continue;
        if (!shifts && n > 0) rows.list_keys(problem_.paging, entry_, softmax_[n].kv_head, strip);

        const int64_t shift = shifts ? n * view.head_stride * size_of(view.dtype) : 0;
        step(n, seen.begin - seen_[n].begin,
             Strip{rows.addresses() + (seen.begin - strip.begin), shift, seen.size(), rows.columns(),
                   rows.dtype()});
      }
    }
  }

  void weigh(int n, Interval block) {
    PanelState& state = softmax_[n];
    const Tile tile = scores_.trim(state.bounded, block);
    if (tile.keys.empty()) return;
    scores_.complete(tile, scores_of(n));
    const float* shrink = softmax_.weigh(tile, scores_of(n), state);
    for (int row = 0; row < rows_; ++row) {
      update_row(state.values[row], problem_.dim_v, [&](Floats sum, int) { return sum * shrink[row]; });
    }
  }

  const Problem& problem_;
  const ForwardTask& task_;
  const Entry& entry_;
  Prefetcher& ahead_;
  Scratch scratch_;
  OnlineSoftmax softmax_;
  int rows_;
  Scores scores_;
  Rows k_rows_, v_rows_;
  Matrix<float> x_;
  Interval* seen_;  // by each panel, of the present block
};

}  // namespace regard::cpu::REGARD_ISA
