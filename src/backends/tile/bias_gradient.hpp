// Computes dbias in a fixed order. A block owns one tile of the bias, recomputes dx wherever that tile is
// broadcast, and sums those. `JoinBiasSums` finishes the sum if several blocks shared a tile, or if the bias
// is also broadcast along queries or keys.
#pragma once

#include "backends/gpu/small_kernel.hpp"
#include "backends/tile/backward_block.hpp"
#include "backends/tile/tangent_block.hpp"

namespace regard::tile {

template <class Arch, Config config>
class BiasGradient {
 public:
  REGARD_DEVICE BiasGradient(const Params& params, int64_t block)
      : params_(params),
        part_(static_cast<int32_t>(block / count_of(params.bias.owned))),
        owned_(coordinates_in(params.bias.owned, block % count_of(params.bias.owned))) {}

  REGARD_DEVICE void run() {
    const BiasSchedule& schedule = params_.bias;
    REGARD_NO_UNROLL
    for (int64_t n = part_; n < count_of(schedule.repeats); n += schedule.parts) {
      const Shape repeat = coordinates_in(schedule.repeats, n);
      add({owned_.batch + repeat.batch, owned_.heads + repeat.heads, owned_.rows + repeat.rows},
          owned_.columns + repeat.columns);
    }
    const Region to{params_.results.qk,
                    part_ * schedule.sums.batch + owned_.batch,
                    owned_.heads,
                    {0, schedule.sums.rows},
                    owned_.rows * config.rows,
                    owned_.columns * config.columns};
    if constexpr (config.has_tangents()) Arch::barrier();  // the staging lies over the operands
    constexpr arch::SharedAddress staging = Block<Arch, config>::shared().result_qk;
    if (config.type == DType::float32 || to.tensor.view.dtype == DType::float32) {
      write_tile<float, config.waves, config.family>(sum_, to, staging);
    } else {
      write_tile<ElementOf<config.type>, config.waves, config.family>(sum_, to, staging);
    }
  }

 private:
  using Scores = typename Block<Arch, config>::Scores;

  REGARD_DEVICE void add(const Assignment& queries, int32_t key_tile) {
    std::conditional_t<config.has_tangents(), TangentBlock<Arch, config>, BackwardBlock<Arch, config>> block(
        params_, queries);
    if (block.empty()) return;
    Arch::wave_barrier();  // `survey` overwrites the previous repeat's tokens
    block.survey();
    const Step step = block.step_at(key_tile);
    if (!step.exists) return;
    block.prepare();
    Scores dx = block.score_gradients(step);
    sum_.for_each([&](float& sum, int r, int c) { sum += dx(r, c); });
  }

  const Params& params_;
  int32_t part_;
  Shape owned_;
  Scores sum_{};
};

struct BiasSumParams {
  View sums, dbias;
  Shape shape;  // of dbias
  Shape terms;  // of each element: parts along the batch axis, and the rows and columns that are summed
  bool by_waves = false;  // a wave to each element, rather than a lane
};

template <class Arch>
struct JoinBiasSums : gpu::SmallKernel {
  using Params = BiasSumParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int lanes = params.by_waves ? Arch::wave_size : 1;
    const int64_t element = (block * waves * Arch::wave_size + Arch::thread()) / lanes;
    if (element >= count_of(params.shape)) return;
    const Shape at = coordinates_in(params.shape, element);
    float sum = 0;
    for (int64_t n = Arch::lane() % lanes; n < count_of(params.terms); n += lanes) {
      const Shape term = coordinates_in(params.terms, n);
      sum += Arch::load(params.sums.at<float>(
          params.sums.offset(int64_t{term.batch} * params.shape.batch + at.batch, at.heads,
                             at.rows + term.rows, at.columns + term.columns)));
    }
    if (params.by_waves) sum = arch::reduce<Arch>(sum, arch::Sum{});
    if (Arch::lane() % lanes != 0) return;
    gpu::store_float<Arch>(params.dbias, params.dbias.offset(at.batch, at.heads, at.rows, at.columns), sum);
  }
};

}  // namespace regard::tile
