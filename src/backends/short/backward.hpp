// Backward, in one kernel of five products with no atomics. Each wave has two roles. It is the *owner* of one
// tile of keys, and the *host* of at most one of a step's tiles of queries. A step has three phases, with
// barriers between them:
//   1. As host, a wave waits for its queries, and computes their deltas.
//   2. As owner, it goes through all the step's queries, adds to its dk and dv, and leaves dS in shared
//   memory.
//   3. As host, it multiplies its queries' dS by all the keys, and writes their dq.
#pragma once

#include "backends/gpu/delta_kernel.hpp"
#include "backends/short/table.hpp"

namespace regard::short_keys {

template <class Arch, class T, int Dim>
class Backward {
 public:
  using Params = short_keys::Params;
  static constexpr int waves = resident_waves(true, Dim);
  static constexpr int resident_blocks = 1;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const Walk walk = Walk::of<Arch>(params, block);
    Backward(params, walk).walk();
  }

 private:
  using Tokens = short_keys::Tokens<Arch, T, Dim>;
  using Keys = KeysAndValues<Arch, T, Dim>;
  using Result = typename Tokens::Result;
  using Fragment = Tile<Arch, side, side>;
  using QueryTerms = gpu::QueryTerms;

  REGARD_DEVICE Backward(const Params& params, const Walk& walk)
      : params_(params), problem_(params.problem), walk_(walk), table_(params, walk), dbias_(params, walk) {}

  REGARD_DEVICE void walk() {
    Step step = walk_.first_step();
    fetch(step);
    if (dbias_.wanted()) dbias_.clear();
    REGARD_NO_UNROLL
    while (walk_.exists(step)) {
      if (walk_.needs_new_table(step)) fill_table(step);
      Arch::wait_for_copies();
      make_terms(step);
      Arch::barrier();
      if (const Step next = walk_.after(step); walk_.exists(next)) fetch(next);
      meet_queries(step);
      Arch::barrier();
      if (walk_.ends_sequence(step)) write_dk_and_dv(step);
      write_dq(step);
      step = walk_.after(step);
    }
    if (dbias_.wanted()) dbias_.write();
  }

  // ---- Shared memory, by a tile's number in its step ----

  static constexpr int q_place = 0, dout_place = 1, out_place = 2;

  REGARD_DEVICE Tokens tokens(const Step& step, int n, int place) const {
    return {params_.schedule.shared.queries + step.query_stage + n * query_tile_bytes(true, Dim), place};
  }

  REGARD_DEVICE arch::SharedAddress terms_address(int n, int query) const {
    return params_.schedule.shared.query_terms + (n * side + query) * sizeof(QueryTerms);
  }

  // dS for the step's nth tile of queries and one tile of keys, stored with the keys as rows.
  REGARD_DEVICE arch::SharedFragment ds(int n, int key_tile) const {
    const arch::SharedMatrix<side, side> all{params_.schedule.shared.ds};
    return all.fragment(0, (n * params_.schedule.key_tiles + key_tile) * side);
  }

  // ---- As host ----

  REGARD_DEVICE void fetch(const Step& step) {
    const int n = walk_.wave();
    if (walk_.begins_sequence(step)) Keys(params_, step).fetch(problem_, walk_.keys(step, n));
    const Rows queries = walk_.queries(step, n);
    if (!queries.empty()) {
      tokens(step, n, q_place).fetch(problem_.q, queries, problem_.dim);
      tokens(step, n, dout_place).fetch(params_.gradients.dout, queries, problem_.dim_v);
      tokens(step, n, out_place).fetch(params_.outputs.out, queries, problem_.dim_v);
    }
    Arch::commit_copies();
    stats_ = {};
    if (Arch::lane() >= queries.count) return;
    const int32_t query = queries.first + Arch::lane();
    stats_ = gpu::load_stats<Arch>(params_.outputs.stats, queries.batch, queries.head, query);
    if (const View& dlse = params_.gradients.dlse; dlse.given())
      dlse_ = Arch::load(dlse.at<float>(dlse.offset(queries.batch, queries.head, query)));
  }

  // Stores each query's `QueryTerms`. rowsum(dout * out) is taken from the diagonal of dout * transpose(out).
  REGARD_DEVICE void make_terms(const Step& step) const {
    const int n = walk_.wave();
    const Rows queries = walk_.queries(step, n);
    if (queries.empty()) return;
    Arch::wave_barrier();
    const Tokens dout = tokens(step, n, dout_place);
    Fragment products{dout.dot_products_with(tokens(step, n, out_place).hold())};
    products.for_each([&](float x, int r, int c) {
      if (products.row(r) == products.column(c)) Arch::store_shared(terms_address(n, products.row(r)), x);
    });
    Arch::wave_barrier();
    if (Arch::lane() >= side) return;
    const arch::SharedAddress mine = terms_address(n, Arch::lane());
    const float delta = Arch::template load_shared<float>(mine) - dlse_;
    const bool has_weights = stats_.sum != 0;
    Arch::store_shared(
        mine, has_weights ? QueryTerms{stats_.max, Arch::log(stats_.sum) * log2_e, delta} : QueryTerms{});
    if (!has_weights && Arch::lane() < queries.count) dout.clear_row(Arch::lane());  // its dout may be NaN
  }

  REGARD_DEVICE void write_dq(const Step& step) const {
    const int n = walk_.wave();
    const Rows queries = walk_.queries(step, n);
    if (queries.empty() || !params_.gradients.dq.given()) return;
    const Interval tiles = Sight<Arch>(step.sequence.keys_seen(problem_.band), queries).tiles();
    Result dq{};
    REGARD_NO_UNROLL
    for (int tile = tiles.begin; tile < tiles.end; ++tile)
      Keys(params_, step).k(tile).add_weighted(dq, Arch::load_left_transposed(ds(n, tile)));
    dq.for_each([&](float& x, int, int) { x *= problem_.scale; });
    tokens(step, n, out_place).write(dq, params_.gradients.dq, queries, problem_.dim);
  }

  // ---- As owner ----

  REGARD_DEVICE void fill_table(const Step& step) const {
    REGARD_NO_UNROLL
    for (int32_t tile = walk_.tiles().begin; tile < walk_.tiles().end; ++tile)
      table_.fill(step.batch, tile, walk_.wave());
  }

  REGARD_DEVICE void meet_queries(const Step& step) {
    const Sight<Arch> sight(step.sequence.queries_seeing(problem_.band), walk_.keys(step, walk_.wave()));
    const Interval seen = sight.tiles();
    const int count = lesser(params_.schedule.step_tiles, walk_.tiles().end - step.first_tile);
    int32_t tile_in_head = walk_.first_query_of(step.first_tile) / side;
    REGARD_NO_UNROLL
    for (int n = 0; n < count; ++n) {
      const Fragment gradients =
          seen.contains(tile_in_head) ? meet(step, n, sight, tile_in_head) : Fragment{};
      Arch::template store_fragment<T>(ds(n, walk_.wave()), gradients.fragment[0][0]);
      if (++tile_in_head == params_.schedule.head_tiles.value()) tile_in_head = 0;
    }
  }

  // Adds one tile of queries to dk, dv and dbias, and returns dS. With x the scores, P = exp(x - max) / sum
  // and dS = P * (dot(dout, v) - delta).
  REGARD_DEVICE Fragment meet(const Step& step, int n, const Sight<Arch>& sight, int32_t tile_in_head) {
    const Keys keys(params_, step);
    const Tokens q = tokens(step, n, q_place);
    const Tokens dout = tokens(step, n, dout_place);
    Fragment p{q.dot_products_with(keys.k(walk_.wave()).hold())};
    Fragment ds{dout.dot_products_with(keys.v(walk_.wave()).hold())};
    if (has_table(problem_)) {
      table_.score(p, step.first_tile + n, walk_.wave());
    } else {
      // Round the score as forward rounded its max. With a huge score, any difference would be huge in the
      // exponent.
      p.for_each([&](float& x, int, int) { x = Arch::product(x, problem_.scale); });
    }
    sight.hide(p, tile_in_head * side);
    QueryTerms terms;
    p.for_each([&](float& x, int r, int c) {
      if (r == 0) terms = Arch::template load_shared<QueryTerms>(terms_address(n, p.column(c)));
      x = terms.weight_of<Arch>(x);
      ds(r, c) = x * (ds(r, c) - terms.delta);
    });
    dout.add_weighted(dv_, Arch::template to_left<T>(p.fragment[0][0]));
    q.add_weighted(dk_, Arch::template to_left<T>(ds.fragment[0][0]));
    if (dbias_.wanted()) dbias_.add(step.first_tile + n, ds);
    return ds;
  }

  REGARD_DEVICE void write_dk_and_dv(const Step& step) {
    dk_.for_each([&](float& x, int, int) { x *= problem_.scale; });
    write_and_clear(step, dk_, params_.gradients.dk, params_.dk, problem_.dim);
    write_and_clear(step, dv_, params_.gradients.dv, params_.dv, problem_.dim_v);
  }

  // The result is staged over this wave's tile of v, which no other wave reads.
  REGARD_DEVICE void write_and_clear(const Step& step, Result& sums, const View& view, const Parts& parts,
                                     int32_t columns) const {
    const Rows keys = walk_.keys(step, walk_.wave());
    if (parts.given()) {
      float* first = parts.at(walk_.tile_part(), keys.batch, keys.head, keys.first + sums.row(0));
      sums.for_each(
          [&](float x, int r, int c) { Arch::store(first + sums.row_step(r) * Dim + sums.column(c), x); });
    } else if (view.given()) {
      Keys(params_, step).v(walk_.wave()).write(sums, view, keys, columns);
    }
    sums = {};
  }

  const Params& params_;
  const Problem& problem_;
  const Walk& walk_;
  Table<Arch, T, true> table_;
  BiasGradient<Arch> dbias_;
  Result dk_{}, dv_{};
  // Of this lane's query, in the step last fetched.
  RowStats stats_;
  float dlse_ = 0;
};

}  // namespace regard::short_keys
