// Backward's epilogue: stores one warp's rows of an item's dq, dk or dv.
#pragma once

#include "backends/hopper/step.cuh"

namespace regard::hopper {

template <class Element, Tiling T>
class GradientStore {
 public:
  REGARD_SM90 GradientStore(const Params& params, const Step& step, Consumer consumer)
      : params_(params), step_(step), consumer_(consumer) {}

  // Each applies the factor that the main loop left out. Results that are staged go over `own`.
  REGARD_SM90 void dqk(const Fragment<T.dim>& sums, SharedTile<group_rows, T.dim>& own) const {
    const View& to = T.owns_queries() ? params_.gradients.dq : params_.gradients.dk;
    store(sums, params_.problem.scale, to, params_.problem.dim, own);
  }

  REGARD_SM90 void dv(const Fragment<T.dim_v>& sums, SharedTile<group_rows, T.dim_v>& own) const {
    const float scale = T.general() ? params_.problem.dropout.keep_scale : 1;
    store(sums, scale, params_.gradients.dv, params_.problem.dim_v, own);
  }

 private:
  // `to` is float32 if the item has only part of a group, whose parts are summed later.
  template <int Dim>
  REGARD_SM90 void store(const Fragment<Dim>& sums, float scale, const View& to, int dim,
                         SharedTile<group_rows, Dim>& own) const {
    if (!to.given()) return;
    const auto offset_of = [&](OwnRow row) {
      return to.offset(step_.batch, step_.head_set, step_.own.row + row.token);
    };
    if (!T.owns_queries() && to.dtype == DType::float32) {
      store_rows<T>(params_, sums, {scale, scale}, dim, step_, consumer_,
                    [&](OwnRow row) { return to.at<float>(offset_of(row)); });
    } else if constexpr (T.stages_results()) {
      own.template write<Element>(consumer_.warp * warp_rows, sums, {scale, scale});
    } else {
      store_rows<T>(params_, sums, {scale, scale}, dim, step_, consumer_,
                    [&](OwnRow row) { return to.at<Element>(offset_of(row)); });
    }
  }

  const Params& params_;
  const Step& step_;
  Consumer consumer_;
};

}  // namespace regard::hopper
