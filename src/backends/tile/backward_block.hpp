// The elementwise middle of backward, which turns a tile's two dot products into P and dx. With x the scores:
//   P = exp(x - max) / sum,   dx = P * (keep * dot(dout, v) / (1 - p) - delta).
#pragma once

#include "backends/tile/block.hpp"

namespace regard::tile {

template <class Arch, Config config>
class BackwardBlock : public Block<Arch, config> {
 public:
  using Scores = typename Block<Arch, config>::Scores;

  REGARD_DEVICE BackwardBlock(const Params& params, const Assignment& assignment)
      : Block<Arch, config>(params, assignment) {}

  // Call this once before the walk, and only if the block is not empty.
  REGARD_DEVICE void prepare() {
    if (this->drops()) dropout_key_ = this->problem().dropout.key();
    if constexpr (!config.owns_keys()) {
      REGARD_UNROLL
      for (int r = 0; r < Scores::lane_rows; ++r) {
        const int row = lesser(this->block_row(r), this->rows() - 1);
        row_terms_[r] = Arch::load(terms_of({}, this->own()) + this->first_token() + row);
      }
    }
  }

  // A block that owns keys meets new queries in each step. This starts the copy of their `QueryTerms`.
  REGARD_DEVICE void fetch_terms(Step step) const {
    static_assert(config.columns <= config.waves * Arch::wave_size);
    if (!config.owns_keys() || Arch::thread() >= config.columns) return;
    const int32_t first = step.tile * config.columns;
    Arch::copy_async(terms_address(Arch::thread()), terms_of(step, this->other()) + first + Arch::thread(),
                     Arch::thread() < this->other().length - first);
  }

  // Turns `qk` from q.k into keep * P. Turns `vo` from dout.v into the gradient of scale * q.k, or in a dbias
  // kernel into dx. If a kernel uses only one of the results, the compiler drops the other.
  REGARD_DEVICE void differentiate(Scores& qk, Scores& vo, Step step) const {
    const Problem& problem = this->problem();
    KeepBits<Arch, config> keep;
    if (this->drops()) {
      keep.draw(*this, step, dropout_key_);
      if constexpr (config.job != Job::dv) keep.apply(vo);
    }
    const float keep_scale = config.general() ? problem.dropout.keep_scale : 1;
    if constexpr (config.general()) {
      for_each_with_terms(vo, [&](float& dp, const gpu::QueryTerms& terms, int, int) {
        dp = __builtin_fmaf(dp, keep_scale, -terms.delta);
      });
    }
    [[maybe_unused]] Scores products = qk;
    [[maybe_unused]] Scores dx = vo;
    const Scorer<Arch, config> scorer(*this, step);
    scorer.score(qk, [&](float tanh, int r, int c) {
      if constexpr (config.job != Job::dbias) vo(r, c) *= cap_derivative<gpu::Math<Arch>>(tanh);
    });
    for_each_with_terms(qk, [&](float& x, const gpu::QueryTerms& terms, int r, int c) {
      // Round the score as forward rounded its max. With a huge score, any difference would be huge in the
      // exponent.
      const float score = config.general() ? x : Arch::product(x, problem.scale);
      x = terms.weight_of<Arch>(score);
      vo(r, c) = x * (config.general() ? vo(r, c) : vo(r, c) - terms.delta);
      if (config.has_function() && x == 0) vo(r, c) = 0;  // where a key is hidden, its function may give NaN
    });

    const gpu::TermGradients& sums = this->params().terms;
    const bool adds_terms = config.can_add_terms() && this->slice() == 0;
    if constexpr (config.can_add_terms() && config.has_options()) {
      if (adds_terms && sums.relative.wanted()) {
        dx.for_each([&](float& x, int r, int c) { x *= qk(r, c); });
        scorer.add_to_relative_bias(dx, sums);
      }
    }
    if constexpr (config.has_function() && config.writes_qk())
      scorer.back_through_function(products, vo, adds_terms && sums.floats.wanted());
    if (config.writes_vo() && this->drops()) keep.apply(qk);
  }

  // One step's dx, for a kernel that is pieced.
  REGARD_DEVICE Scores score_gradients(Step step) const {
    Scores dx = this->pieced_vo_products(step);
    Scores qk = this->pieced_qk_products(step);
    differentiate(qk, dx, step);
    return dx;
  }

 private:
  REGARD_DEVICE static arch::SharedAddress terms_address(int column) {
    return Block<Arch, config>::shared().query_terms + column * sizeof(gpu::QueryTerms);
  }

  REGARD_DEVICE const gpu::QueryTerms* terms_of(Step step, Span queries) const {
    const View& view = this->params().query_terms;
    return reinterpret_cast<const gpu::QueryTerms*>(
               view.at<float>(view.offset(this->batch(), this->query_head(step)))) +
           queries.first_row;
  }

  template <class Visit>
  REGARD_DEVICE void for_each_with_terms(Scores& tile, Visit visit) const {
    gpu::QueryTerms terms;
    tile.for_each([&](float& x, int r, int c) {
      if (!config.owns_keys()) {
        terms = row_terms_[r];
      } else if (r == 0) {
        terms = Arch::template load_shared<gpu::QueryTerms>(
            terms_address(config.first_column(Arch::wave()) + Scores::column(c)));
      }
      visit(x, terms, r, c);
    });
  }

  gpu::QueryTerms row_terms_[Scores::lane_rows];
  PhiloxKey dropout_key_;
};

}  // namespace regard::tile
