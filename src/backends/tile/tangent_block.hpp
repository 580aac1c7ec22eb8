// What forward mode and the second pass share: fetching a step's operands, their dot products, and the
// elementwise arithmetic of semantics/tangents.hpp. A `t` marks a tangent.
#pragma once

#include "backends/tile/block.hpp"
#include "semantics/tangents.hpp"

namespace regard::tile {

// These kernels are always pieced, with a piece as wide as a slice of the results. If the head dims fit in
// one piece, the block's own operands stay in shared memory, and the other side's are fetched once a step.
template <class Arch, Config config>
class TangentBlock : public Block<Arch, config> {
 public:
  using Scores = typename Block<Arch, config>::Scores;
  using T = typename Block<Arch, config>::T;
  static_assert(config.piece == config.dim && config.piece == config.dim_v);

  // `products` fills these with q.k, its tangent, dout.v and its tangent. Later functions change them in
  // place.
  struct Tiles {
    Scores x, tx, dx, tdx;
  };

  REGARD_DEVICE TangentBlock(const Params& params, const Assignment& assignment)
      : Block<Arch, config>(params, assignment) {}

  // Call this once before the walk, and only if the block is not empty.
  REGARD_DEVICE void prepare() {
    if (this->drops()) dropout_key_ = this->problem().dropout.key();
  }

  REGARD_DEVICE static auto other_operand(Operand operand) {
    return staged<config.columns>(Block<Arch, config>::shared().other_piece, operand);
  }

  // Computes a step's dot products. It leaves the block's slice of the other side's operands in shared
  // memory, for the caller's last products.
  REGARD_DEVICE Tiles products(Step step) {
    const int32_t pieces =
        ceil_div(greater(this->problem().dim, this->problem().dim_v), int32_t{config.piece});
    const bool fetches_slice = pieces > 1 && !config.does(Job::dbias);
    Tiles tiles{};
    REGARD_NO_UNROLL
    for (int32_t piece = 0; piece < pieces + (fetches_slice ? 1 : 0); ++piece) {
      const int32_t column = (piece < pieces ? piece : this->slice()) * config.piece;
      Arch::barrier();
      if (piece < pieces && (pieces > 1 || !has_own_)) fetch_own(column);
      fetch_other(step, column);
      this->arrive();
      REGARD_NO_UNROLL
      for (int first = 0; piece < pieces && first < config.piece; first += depth_at_once)
        add_products(tiles, first);
    }
    has_own_ = true;
    return tiles;
  }

  // Turns x and tx into the scores and their tangents. Under a cap, it first calls on_cap(tanh, ts, r, c).
  template <class OnCap>
  REGARD_DEVICE void score(Tiles& tiles, Step step, OnCap on_cap) const {
    const Scorer<Arch, config> scorer(*this, step);
    tiles.tx.for_each([&](float& tx, int, int) { tx *= this->problem().scale; });
    scorer.score(tiles.x, [&](float tanh, int r, int c) {
      on_cap(tanh, tiles.tx(r, c), r, c);
      tiles.tx(r, c) *= cap_derivative<gpu::Math<Arch>>(tanh);
    });
    if (const View& tbias = this->params().tbias; tbias.given())
      scorer.for_each_with(tbias, tiles.tx, [](float& tx, float term) { tx += term; });
  }

  REGARD_DEVICE KeepBits<Arch, config> draw(Step step) const {
    KeepBits<Arch, config> keep;
    if (this->drops()) keep.draw(*this, step, dropout_key_);
    return keep;
  }

  // For the second pass. x becomes keep * tP. dx and tdx become the gradient of the scaled dot products and
  // its tangent, or in a dbias kernel those of the scores.
  REGARD_DEVICE void differentiate(Tiles& tiles, Step step) const {
    const Problem& problem = this->problem();
    const KeepBits<Arch, config> keep = draw(step);
    if (this->drops()) {
      keep.apply(tiles.dx);
      keep.apply(tiles.tdx);
    }
    for_each_with_terms(
        tiles.dx, step,
        [&](float& dp, const gpu::QueryTerms& terms, const gpu::QueryTerms& moved, int r, int c) {
          dp = __builtin_fmaf(dp, problem.dropout.keep_scale, -terms.delta);
          tiles.tdx(r, c) = __builtin_fmaf(tiles.tdx(r, c), problem.dropout.keep_scale, -moved.delta);
        });
    score(tiles, step, [&](float tanh, float ts, int r, int c) {
      if constexpr (!config.does(Job::dbias))
        back_through_cap<gpu::Math<Arch>>(tanh, problem.softcap, ts, tiles.dx(r, c), tiles.tdx(r, c));
    });
    for_each_with_terms(
        tiles.x, step, [&](float& x, const gpu::QueryTerms&, const gpu::QueryTerms& moved, int r, int c) {
          const float weight = moved.weight_of<Arch>(x);
          const auto weighted = [&](float factor) { return weight != 0 ? weight * factor : 0; };
          const float centred = tiles.tx(r, c) - moved.tlse;
          tiles.tdx(r, c) = weighted(__builtin_fmaf(centred, tiles.dx(r, c), tiles.tdx(r, c)));
          tiles.dx(r, c) = weighted(tiles.dx(r, c));
          x = weighted(centred);
        });
    if (config.writes_vo() && this->drops()) keep.apply(tiles.x);
  }

  REGARD_DEVICE Scores score_gradients(Step step) {
    Tiles tiles = products(step);
    differentiate(tiles, step);
    return tiles.tdx;
  }

 private:
  template <int Rows>
  REGARD_DEVICE static Staged<T, Rows, config.piece> staged(arch::SharedAddress first, Operand operand) {
    constexpr uint32_t bytes = planes<T> * arch::SharedMatrix<Rows, config.piece>::bytes;
    return {first + static_cast<uint32_t>(operand) * bytes};
  }

  REGARD_DEVICE static auto own_operand(Operand operand) {
    return staged<config.rows>(Block<Arch, config>::shared().own_piece, operand);
  }

  template <int Rows>
  REGARD_DEVICE static void fetch(Staged<T, Rows, config.piece> to, const Region& from) {
    if constexpr (std::is_same_v<T, float>) {
      fetch_floats_now<Arch, config.waves>(to, from);
    } else {
      Block<Arch, config>::start_fetch(to, from);
    }
  }

  REGARD_DEVICE void fetch_own(int32_t column) const {
    REGARD_NO_UNROLL
    for (int n = 0; n < config.operands(config.owns_keys()); ++n)
      fetch(own_operand(static_cast<Operand>(n)), this->own_region(this->params().own_operands[n], column));
  }

  REGARD_DEVICE void fetch_other(Step step, int32_t column) const {
    REGARD_NO_UNROLL
    for (int n = 0; n < config.operands(!config.owns_keys()); ++n)
      fetch(other_operand(static_cast<Operand>(n)),
            this->other_region(this->params().other_operands[n], step, column));
  }

  // With three planes to an operand, the loads of a whole piece would not fit in AMD's registers.
  static constexpr int depth_at_once = planes<T> > 1 ? arch::side : config.piece;

  REGARD_DEVICE static void add_products(Tiles& tiles, int first) {
    const auto add = [first](Scores& sums, Operand own, Operand other) {
      const auto mine = own_operand(own).from_row(Arch::wave() * config.wave_rows());
      add_product<T, depth_at_once, config.owns_keys()>(
          sums, [&](int row, int depth) { return load_planes<Arch::load_left>(mine, row, first + depth); },
          [&](int column, int depth) {
            return load_planes<Arch::load_right>(other_operand(other), column, first + depth);
          });
    };
    add(tiles.x, Operand::qk, Operand::qk);
    add(tiles.tx, Operand::tqk, Operand::qk);
    add(tiles.tx, Operand::qk, Operand::tqk);
    if constexpr (!config.does(Job::out)) {
      add(tiles.dx, Operand::vo, Operand::vo);
      add(tiles.tdx, config.owns_keys() ? Operand::tvo : Operand::vo,
          config.owns_keys() ? Operand::vo : Operand::tvo);
    }
  }

  // Calls visit(element, its query's terms, their tangents, r, c).
  template <class Visit>
  REGARD_DEVICE void for_each_with_terms(Scores& tile, Step step, Visit visit) const {
    constexpr int queries = config.owns_keys() ? Scores::lane_columns : Scores::lane_rows;
    constexpr int keys = config.owns_keys() ? Scores::lane_rows : Scores::lane_columns;
    const Scorer<Arch, config> scorer(*this, step);
    const int64_t first_row = (config.owns_keys() ? this->other() : this->own()).first_row;
    REGARD_UNROLL
    for (int query = 0; query < queries; ++query) {
      const int64_t row =
          first_row + (config.owns_keys() ? scorer.column_index(query) : scorer.row_index(query));
      const auto load = [&](const View& terms) {
        return gpu::load_terms<Arch>(terms, this->batch(), this->query_head(step), row);
      };
      const gpu::QueryTerms terms = load(this->params().query_terms);
      const gpu::QueryTerms moved = load(this->params().tangent_terms);
      REGARD_UNROLL
      for (int key = 0; key < keys; ++key) {
        const int r = config.owns_keys() ? key : query;
        const int c = config.owns_keys() ? query : key;
        visit(tile(r, c), terms, moved, r, c);
      }
    }
  }

  PhiloxKey dropout_key_;
  bool has_own_ = false;
};

}  // namespace regard::tile
