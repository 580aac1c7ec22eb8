// Forward. All of a sequence's keys are in shared memory, and in each step a wave takes one tile of queries.
// Waves meet only where a sequence begins.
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

  // A tile of queries on its way over the keys.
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
    fetch(step);
    REGARD_NO_UNROLL
    while (walk_.exists(step)) {
      if (walk_.needs_new_table(step)) fill_table(step);
      Arch::wait_for_copies();
      walk_.begins_sequence(step) ? Arch::barrier() : Arch::wave_barrier();
      const typename Tokens::Held q = own(q_place).hold();
      Arch::wave_barrier();
      const Step next = walk_.after(step);
      if (walk_.exists(next)) fetch(next);
      attend(step, q);
      step = next;
    }
  }

  static constexpr int q_place = 0, out_place = 1;

  REGARD_DEVICE Tokens own(int place) const {
    return {params_.schedule.shared.queries + walk_.wave() * query_tile_bytes(false, Dim), place};
  }

  REGARD_DEVICE void fetch(const Step& step) const {
    own(q_place).fetch(problem_.q, walk_.queries(step, walk_.wave()), problem_.dim);
    if (walk_.begins_sequence(step)) {
      REGARD_NO_UNROLL
      for (int tile = walk_.wave(); tile * side < step.sequence.keys.length; tile += params_.schedule.waves)
        Keys(params_, step).fetch(problem_, walk_.keys(step, tile));
    }
    Arch::commit_copies();
  }

  // With a table, a block has one step in each sequence.
  REGARD_DEVICE void fill_table(const Step& step) const {
    const int32_t tile = step.first_tile + walk_.wave();
    if (tile >= walk_.tiles().end) return;
    REGARD_NO_UNROLL
    for (int key_tile = 0; key_tile < params_.schedule.key_tiles; ++key_tile)
      table_.fill(step.batch, tile, key_tile);
  }

  REGARD_DEVICE void attend(const Step& step, const typename Tokens::Held& q) const {
    const Rows queries = walk_.queries(step, walk_.wave());
    if (queries.empty()) return;
    Pass pass{step.first_tile + walk_.wave(), q, Keys(params_, step),
              Sight<Arch>(step.sequence.keys_seen(problem_.band), queries),
              tile::RunningSoftmax<Arch, side>(has_table(problem_) ? 1 : problem_.scale)};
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
    pass.softmax.template weigh<true>(scores, pass.out);
    REGARD_UNROLL
    for (int n = 0; n < Width; ++n)
      pass.keys.v(first + n).add_weighted(pass.out, Arch::template to_left<T>(scores.fragment[0][n]));
  }

  REGARD_DEVICE void write_results(Pass& pass, const Rows& queries) const {
    const Outputs& outputs = params_.outputs;
    const View& sinks = problem_.sinks;
    const float sink =
        sinks.given() ? gpu::load_float<Arch>(sinks, sinks.offset(0, queries.head)) : -infinity;
    const FinishedRow<float> rows[] = {pass.softmax.finish(0, sink), pass.softmax.finish(1, sink)};
    pass.out.for_each([&](float& x, int r, int) { x *= rows[r].factor; });
    own(out_place).write(pass.out, outputs.out, queries, problem_.dim_v);

    // Of the four lanes that hold the same two rows, two take a row each.
    const int r = Arch::lane() & Arch::Layout::row_lanes;
    const FinishedRow<float> mine = r == 0 ? rows[0] : rows[1];
    const int row = pass.out.row(r % 2);
    if (r >= 2 || row >= queries.count) return;
    const auto at = [&](const View& view) {
      return view.at<float>(view.offset(queries.batch, queries.head, queries.first + row));
    };
    if (outputs.lse.given()) Arch::store(at(outputs.lse), mine.lse);
    if (outputs.max_scores.given()) Arch::store(at(outputs.max_scores), mine.max_score);
    if (!outputs.stats.given()) return;
    Arch::store(at(outputs.stats), mine.stats.max);
    Arch::store(at(outputs.stats) + outputs.stats.column_stride, mine.stats.sum);
  }

  const Params& params_;
  const Problem& problem_;
  const Walk& walk_;
  Table<Arch, T, false> table_;
};

}  // namespace regard::short_keys
