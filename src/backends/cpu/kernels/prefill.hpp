// Forward for many queries: each block of keys is packed once, and then meets all the panels of the task.
#pragma once

#include "backends/cpu/kernels/softmax.hpp"

namespace regard::cpu::REGARD_ISA {

class Prefill {
 public:
  Prefill(const Call& call, const ForwardTask& task, Prefetcher& ahead)
      : problem_(call.problem),
        out_(call.outputs.out),
        task_(task),
        entry_(*task.entry),
        ahead_(ahead),
        softmax_(scratch_, call, task),
        scores_(scratch_, problem_, entry_, softmax_.panel_rows(), block_keys),
        k_rows_(scratch_, problem_.k, problem_.dim),
        v_rows_(scratch_, problem_.v, problem_.dim_v),
        k_(take_transposed(scratch_, block_keys, problem_.dim)),
        v_(take_matrix<Word>(scratch_, words_for(block_keys), problem_.dim_v)),
        x_(take_matrix<float>(scratch_, softmax_.panel_rows(), block_keys)) {}

  void run() {
    const int older_regions = ahead_.pending();
    for (int32_t n = 0; n < task_.blocks.count; ++n) {
      const Interval next = task_.blocks[n + 1];
      ahead_.keep_oldest(older_regions);
      expect_k_and_v(ahead_, problem_, entry_, task_.kv_heads, next);
      attend_block(task_.blocks[n], next);
    }
    softmax_.finish();
  }

 private:
  static constexpr int block_keys = prefill_block_keys;

  // A panel's queries are read just before its first tile, and its results are written just after its last.
  // Fetched any earlier, they would leave the cache again.
  void attend_block(Interval block, Interval next_block) {
    int32_t packed_head = -1;
    for (int n = 0; n < softmax_.panels(); ++n) {
      PanelState& state = softmax_[n];
      const Tile tile = scores_.trim(state.bounded, block);
      if (tile.keys.empty()) continue;
      if (!state.has_q) softmax_.pack_queries(state);
      if (state.kv_head != packed_head) pack_block(state.kv_head, block);
      packed_head = state.kv_head;

      const bool last = n + 1 == softmax_.panels();
      expect_tile(softmax_[last ? 0 : n + 1], last ? next_block : block);
      const bool ends = next_block.empty() || next_block.begin >= state.bounded.any_sees.end;
      if (ends && task_.partials == nullptr)
        expect_queries(ahead_, entry_, out_, problem_.dim_v, state.bounded.panel);
      attend_tile(tile, tile.keys.begin - block.begin, state);
      if (ends) softmax_.finish(state);
    }
  }

  void expect_tile(const PanelState& state, Interval block) const {
    scores_.expect(state.bounded, block, ahead_);
    if (!state.has_q) expect_queries(ahead_, entry_, problem_.q, problem_.dim, state.bounded.panel);
  }

  void pack_block(int32_t kv_head, Interval block) {
    k_rows_.list_keys(problem_.paging, entry_, kv_head, block);
    v_rows_.list_keys(problem_.paging, entry_, kv_head, block);
    pack_transposed(k_rows_, k_);
    pack_stacked(v_rows_, v_);
  }

  // The tile starts at key `first` of the packed block.
  void attend_tile(const Tile& tile, int first, PanelState& state) {
    multiply(scores_.product(tile, state.q, k_.from(0, first), x_), ahead_);
    scores_.complete(tile, x_);
    const float* shrink = softmax_.weigh(tile, x_, state);
    multiply({.a = as_words(x_),
              .b = v_.from(words_for(first)),
              .c = state.values,
              .rows = tile.rows(),
              .columns = problem_.dim_v,
              .depth = words_for(tile.columns()),
              .accumulates = state.has_values,
              .row_factors = shrink},
             ahead_);
    state.has_values = true;
  }

  const Problem& problem_;
  const View& out_;
  const ForwardTask& task_;
  const Entry& entry_;
  Prefetcher& ahead_;
  Scratch scratch_;
  OnlineSoftmax softmax_;
  Scores scores_;
  Rows k_rows_, v_rows_;
  Matrix<Word> k_, v_;  // the present block, transposed and stacked
  Matrix<float> x_;
};

}  // namespace regard::cpu::REGARD_ISA
