// Forward. All of a sequence's keys and values are in shared memory. In each step a wave takes one tile of
// queries over them, with an online softmax. The waves need a barrier only where a new sequence's keys
// arrive.
#pragma once

#include "backends/short/table.hpp"
#include "backends/tile/softmax.hpp"

namespace regard::short_keys {

template <class Arch, class T, int Dim>
class Forward {
 public:
  using Params = short_keys::Params;
  static constexpr int waves = resident_waves(false, Dim);
  static constexpr int resident_blocks = 1;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const Walk walk = Walk::of<Arch>(params, block);
    Forward(params, walk).walk();
  }

 private:
  using Tokens = short_keys::Tokens<Arch, T, Dim>;
  using Keys = KeysAndValues<Arch, T, Dim>;
  // The most tiles of keys whose scores are in registers together.
  static constexpr int widest = Dim <= 64 ? 4 : 2;

  // The state of one tile of queries while it goes over the keys.
  struct Pass {
    int32_t tile;
    typename Tokens::Held q;
    Keys keys;
    Sight<Arch> sight;
    tile::RunningSoftmax<Arch, side> softmax;
    typename Tokens::Result out{};
  };

  REGARD_DEVICE Forward(const Params& params, const Walk& walk)
      : params_(params), problem_(params.problem), walk_(walk), table_(params, walk) {}

  REGARD_DEVICE void walk() const {
    Step step = walk_.first_step();
    Rows queries = fetch(step);
    REGARD_NO_UNROLL
    while (walk_.exists(step)) {
      if (walk_.needs_new_table(step)) fill_table(step);
      Arch::wait_for_copies();
      walk_.begins_sequence(step) ? Arch::barrier() : Arch::wave_barrier();
      const typename Tokens::Held q = own(q_place).hold();
      Arch::wave_barrier();
      const Step next = walk_.after(step);
      const Rows next_queries = walk_.exists(next) ? fetch(next) : Rows{};
      if (!queries.empty()) attend(step, queries, q);
      step = next;
      queries = next_queries;
    }
  }

  static constexpr int q_place = 0, out_place = 1;

  REGARD_DEVICE Tokens own(int place) const {
    return {params_.schedule.shared.queries + walk_.wave() * query_tile_bytes(false, Dim), place};
  }

  // Starts the copies for a step, and returns this wave's queries in it.
  REGARD_DEVICE Rows fetch(const Step& step) const {
    const Rows queries = walk_.queries(step, walk_.wave());
    own(q_place).fetch(problem_.q, queries, problem_.dim);
    if (walk_.begins_sequence(step)) {
      REGARD_NO_UNROLL
      for (int tile = walk_.wave(); tile * side < step.sequence.keys.length; tile += params_.schedule.waves)
        Keys(params_, step).fetch(problem_, walk_.keys(step, tile));
    }
    Arch::commit_copies();
    return queries;
  }

  // With a table, a block has one step in each sequence.
  REGARD_DEVICE void fill_table(const Step& step) const {
    const int32_t tile = step.first_tile + walk_.wave();
    if (tile >= walk_.tiles().end) return;
    REGARD_NO_UNROLL
    for (int key_tile = 0; key_tile < params_.schedule.key_tiles; ++key_tile)
      table_.fill(step.batch, tile, key_tile);
  }

  REGARD_DEVICE void attend(const Step& step, const Rows& queries, const typename Tokens::Held& q) const {
    Pass pass{step.first_tile + walk_.wave(), q, Keys(params_, step),
              Sight<Arch>(step.sequence.keys_seen(problem_.band), queries),
              tile::RunningSoftmax<Arch, side>(has_table(problem_) ? 1 : problem_.scale,
                                               /*exact=*/params_.outputs.max_scores.given())};
    cover<widest>(pass, pass.sight.tiles());
    write_results(pass, queries);
  }

  // Takes `Width` tiles of keys at a time, and then what is left by halves.
  template <int Width>
  REGARD_DEVICE void cover(Pass& pass, Interval tiles) const {
    REGARD_NO_UNROLL
    for (; tiles.begin + Width <= tiles.end; tiles.begin += Width) add_keys<Width>(pass, tiles.begin);
    if constexpr (Width > 1) cover<Width / 2>(pass, tiles);
  }

  template <int Width>
  REGARD_DEVICE void add_keys(Pass& pass, int first) const {
    Tile<Arch, side, Width * side> scores;
    REGARD_UNROLL
    for (int n = 0; n < Width; ++n) scores.fragment[0][n] = pass.keys.k(first + n).dot_products_with(pass.q);
    if (has_table(problem_)) table_.score(scores, pass.tile, first);
    pass.sight.hide(scores, first * side);
    pass.softmax.template weigh<true>(scores, pass.out, first == pass.sight.tiles().begin);
    REGARD_UNROLL
    for (int n = 0; n < Width; ++n)
      pass.keys.v(first + n).add_weighted(pass.out, Arch::template to_left<T>(scores.fragment[0][n]));
  }

  REGARD_DEVICE void write_results(Pass& pass, const Rows& queries) const {
    const Outputs& outputs = params_.outputs;
    const Finished rows = finish(pass, queries);
    pass.out.for_each([&](float& x, int r, int) { x *= rows.at[r].factor; });
    own(out_place).write(pass.out, outputs.out, queries, problem_.dim_v);
    write_rows(outputs.stats, queries, rows, [&](float* to, const FinishedRow<float>& row) {
      Arch::store(to, row.stats.max);
      Arch::store(to + outputs.stats.column_stride, row.stats.sum);
    });
    if (!outputs.lse.given() && !outputs.max_scores.given()) return;
    // Calling `finish` again keeps its logarithms inside this branch, so that a call with no lse skips them.
    const Finished again = finish(pass, queries);
    write_rows(outputs.lse, queries, again,
               [](float* to, const FinishedRow<float>& row) { Arch::store(to, row.lse); });
    write_rows(outputs.max_scores, queries, again,
               [](float* to, const FinishedRow<float>& row) { Arch::store(to, row.max_score); });
  }

  // A lane's two rows.
  struct Finished {
    FinishedRow<float> at[2];
  };

  REGARD_DEVICE Finished finish(const Pass& pass, const Rows& queries) const {
    const View& sinks = problem_.sinks;
    if (!sinks.given()) return {pass.softmax.finish(0, -infinity), pass.softmax.finish(1, -infinity)};
    const float sink = gpu::load_float<Arch>(sinks, sinks.offset(0, queries.head));
    return {pass.softmax.finish(0, sink), pass.softmax.finish(1, sink)};
  }

  // Of the four lanes that hold the same two rows, two take a row each.
  template <class Write>
  REGARD_DEVICE static void write_rows(const View& view, const Rows& queries, const Finished& rows,
                                       Write write) {
    const int r = Arch::lane() & Arch::Layout::row_lanes;
    const int row = Tokens::Result::row(r % 2);
    if (!view.given() || r >= 2 || row >= queries.count) return;
    const FinishedRow<float> first = rows.at[0];
    const FinishedRow<float> second = rows.at[1];
    write(view.at<float>(view.offset(queries.batch, queries.head, queries.first + row)),
          FinishedRow<float>(r == 0 ? first : second));
  }

  const Params& params_;
  const Problem& problem_;
  const Walk& walk_;
  Table<Arch, T, false> table_;
};

}  // namespace regard::short_keys
