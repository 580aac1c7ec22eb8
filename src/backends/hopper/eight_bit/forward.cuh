// A consumer warpgroup of the 8-bit kernel. Its steps and their rules are those of ../forward.cuh.
#pragma once

#include "backends/hopper/cursor.cuh"
#include "backends/hopper/eight_bit/queries.cuh"
#include "backends/hopper/hiding.cuh"
#include "backends/hopper/item_results.cuh"
#include "backends/hopper/softmax.cuh"

namespace regard::hopper::eight_bit {

// The range of weights that are rounded to e4m3. They may reach its largest value, 448, and keep its full
// precision down to 2^-12 of the reference's weight.
struct NarrowWeights {
  static constexpr int lift = 6;
  static constexpr float slack = 1.9459F;  // the logarithm of 448 / 2^6
};

inline constexpr int steps_between_promotions = 1024 / tile_keys;

template <Kernel K>
class Forward {
 public:
  REGARD_SM90 Forward(const KernelParams& params, Memory<K>& memory, Consumer consumer)
      : params_(params),
        common_(params.common),
        memory_(memory),
        consumer_(consumer),
        cursor_(memory),
        ping_pong_(consumer.group) {}

  REGARD_SM90 void run() {
    for (; !cursor_.flags().stop(); cursor_.advance()) {
      begin_item();
      for (;; cursor_.advance()) {
        if (!cursor_.flags().visible(consumer_.group)) {
          sit_out(cursor_.number(), cursor_.flags());
        } else {
          attend();
        }
        if (cursor_.flags().last()) break;
        if (steps_left_ == 0) {
          out_.promote(memory_.sums[consumer_.group]);
          steps_left_ = steps_between_promotions;
        }
      }
      finish(memory_.steps[cursor_.number()]);
      memory_.step_ring.release(cursor_.number());
    }
  }

 private:
  static constexpr Tiling tiling = K.tiling;
  using Softmax = BasicRunningSoftmax<NarrowWeights>;

  // An int8 score is (value - bias) * unit. e4m3 scores use only `values`: their unit is fixed for an item.
  struct Tile {
    Fragment<tile_keys> values;
    float key_unit = 0;
    RowUnits units = 0;
    float bias = 0;
  };

  // The scores as the `Tile` that semantics/scores.hpp caps.
  struct Capped {
    static constexpr bool defers_factors = true;
    Fragment<tile_keys>& values;

    REGARD_SM90 static bool has(Term term) { return term == Term::cap; }

    template <class Change>
    REGARD_SM90 void each(Change change) const {
      unrolled<Fragment<tile_keys>::slices>([&](int slice) {
        values.each_in(slice, change);
        values.pin(slice);
        keep_order();
      });
    }
  };

  REGARD_SM90 void begin_item() {
    unit_ = Queries<K>(params_, memory_, memory_.steps[cursor_.number()], consumer_).load();
    softmax_ = {};
    out_.clear();
    steps_left_ = steps_between_promotions;
  }

  // Runs one step or, in an `overlapped` kernel, a run of visible steps until the sums are due for promotion.
  REGARD_SM90 void attend() {
    Tile tile;
    score<false>(tile);
    for (;;) {
      change(tile, cursor_.number(), cursor_.flags());
      --steps_left_;
      const bool goes_on =
          steps_left_ > 0 && !cursor_.flags().last() && cursor_.next_flags().visible(consumer_.group);
      if (!tiling.has(overlapped) || !goes_on) break;
      accumulate(tile, cursor_.number());
      cursor_.advance();
      score<true>(tile);
    }
    if (tiling.has(overlapped)) keep_order();
    accumulate(tile, cursor_.number());
    wait_for_products<0>(out_.recent);
    memory_.vo_ring.release(cursor_.number());
  }

  template <bool Overlapping>
  REGARD_SM90 void score(Tile& tile) {
    const uint32_t n = cursor_.number();
    IntegerFragment<tile_keys> integers;
    cursor_.await_qk_tile();
    ping_pong_.take();
    const auto queries = memory_.queries[consumer_.group].template operand<Depth::columns>();
    const auto keys = memory_.keys[n].template operand<Depth::columns>();
    if constexpr (K.rounds()) {
      start_int8_product<tiling.dim>(integers, queries, keys, memory_.bias);
    } else {
      start_e4m3_product<tiling.dim>(tile.values, queries, keys);
    }
    ping_pong_.hand_on();
    if constexpr (Overlapping) {
      wait_for_products<1>();
      memory_.vo_ring.release(n - 1);
    }
    if (Overlapping || !cursor_.flags().first()) memory_.step_ring.release(n - 1);
    cursor_.read_next_flags();
    values_landed_ = memory_.vo_ring.ready(n);
    if constexpr (K.rounds()) {
      tile.key_unit = memory_.key_units[n].value;
      wait_for_products<0>(integers, out_.recent);
      tile.values.each([&](float& x, int i) { x = __uint_as_float(integers[i]); });
    } else {
      wait_for_products<0>(tile.values, out_.recent);
    }
    memory_.qk_ring.release(n);
  }

  // Each row's unit against a tile of keys. It is clamped, so that no score overflows and -inf stays -inf.
  REGARD_SM90 RowUnits units_against(float key_unit) const {
    const RoundedQuery* first = &memory_.rounded[consumer_.row(0)];
    const auto unit = [&](int half) {
      return at_most(fmaf(first[8 * half].unit, key_unit, 0x1p-100F), 0x1p100F);
    };
    return {unit(0), unit(1)};
  }

  REGARD_SM90 void change(Tile& tile, uint32_t n, StepFlags flags) {
    if (!K.rounds() && common_.extras.has(Extras::cap)) [[unlikely]] {
      cap(tile);
    }
    if (flags.masked(consumer_.group)) [[unlikely]] {
      Hiding<tiling>(common_, memory_.steps[n], consumer_).apply(tile.values);
    }
    if constexpr (K.rounds()) {
      tile.units = units_against(tile.key_unit);
      tile.bias = softmax_.admit_biased(tile.values, integer_bias, tile.units, out_, flags.first());
    } else {
      softmax_.admit(tile.values, last_unit(), wants_max(), out_, flags.first());
    }
  }

  REGARD_SM90 void cap(Tile& tile) const {
    const ScoreUnits units{.into_tanh = at_most(__fdividef(unit_, common_.problem.softcap), 0x1p125F)};
    if (common_.extras.has(Extras::precise_cap)) {
      scale_and_cap<PreciseMath>(common_.problem, Capped{tile.values}, units);
    } else {
      scale_and_cap<FastMath>(common_.problem, Capped{tile.values}, units);
    }
  }

  // The unit of e4m3 scores as the softmax gets them, after any cap.
  REGARD_SM90 float last_unit() const {
    return common_.extras.has(Extras::cap) ? common_.problem.softcap : unit_;
  }

  REGARD_SM90 bool wants_max() const { return !K.rounds() && common_.outputs.max_scores.given(); }

  REGARD_SM90 void sit_out(uint32_t n, StepFlags flags) {
    cursor_.await_qk_tile();
    memory_.vo_ring.wait(n);
    memory_.qk_ring.release(n);
    memory_.vo_ring.release(n);
    if (!flags.first()) memory_.step_ring.release(n - 1);
    ping_pong_.take();
    ping_pong_.hand_on();
    cursor_.read_next_flags();
    cursor_.look_for_next_tile();
  }

  REGARD_SM90 void accumulate(Tile& tile, uint32_t n) {
    if (!values_landed_) [[unlikely]] {
      memory_.vo_ring.wait(n);
    }
    constexpr int slices = Fragment<tile_keys>::slices;
    ByteFragment<tile_keys> weights;
    const auto values = memory_.values[n].template operand<Depth::columns>();
    out_.recent.pin();
    unrolled<slices + 2>([&](int beat) {
      if (const int slice = beat - 2; slice >= 0) {
        softmax_.add(tile.values, slice);
        weights.pack(tile.values, slice);
        if (slice % 2 == 1) {
          fence_products();
          start_slice(out_.recent, weights, values, slice / 2);
        }
      }
      if (beat >= 1 && beat <= slices) softmax_.make_weights(tile.values, beat - 1);
      if (beat < slices) {
        if constexpr (K.rounds()) {
          softmax_.make_exponents(tile.values, beat, tile.units, tile.bias);
        } else {
          softmax_.make_exponents(tile.values, beat, last_unit());
        }
      }
      if (tiling.has(paced) && beat >= 1 && beat < slices) keep_order();
    });
    commit_products();
    cursor_.look_for_next_tile();
  }

  REGARD_SM90 void finish(const Step& step) {
    const ItemResults<tiling> results(common_, step, consumer_);
    out_.join(memory_.sums[consumer_.group]);
    float scale[2] = {Softmax::unlift, Softmax::unlift};
    RowStats keys[2];
    FinishedRow<float> rows[2];
    unrolled<2>([&](int half) {
      if (wants_max()) scale[half] *= softmax_.settle(half, last_unit());
      keys[half] = softmax_.total(half);
      if constexpr (K.rounds()) keys[half].max += memory_.rounded[consumer_.row(half)].shift;
    });
    results.finish(keys, rows);
    if (!results.partial()) unrolled<2>([&](int half) { scale[half] *= rows[half].factor; });
    if constexpr (K.rounds()) {
      restore_columns(step, scale, results.partial() ? RowUnits(keys[0].sum, keys[1].sum) : 1);
    } else {
      const float descale = descale_of(common_.problem.v_descale, step.batch, step.kv_head);
      unrolled<2>([&](int half) { scale[half] *= descale; });
    }
    if (results.partial()) [[unlikely]] {
      return results.store_part(out_.recent, scale, keys);
    }
    if (K.rounds() && common_.outputs.out.dtype == DType::float16) {
      results.template store_out<Float16>(out_.recent, scale);
    } else {
      results.template store_out<BFloat16>(out_.recent, scale);
    }
    results.store_stats(rows);
  }

  // Applies each row's scale, and then dequantises each column of v. The result is first clamped to its
  // column's peak: weights that were rounded up could take it past that, and so past the type's largest
  // finite value.
  REGARD_SM90 void restore_columns(const Step& step, float (&scale)[2], RowUnits weight) {
    const Staged& staged = params_.staged;
    const auto* peaks = reinterpret_cast<const float2*>(
        staged.value_peaks + staged.first_column(common_.problem, step.batch, step.kv_head) + lane_column());
    unrolled<tiling.dim_v / 8>([&](int block) {
      const float2 pair = __ldg(peaks + 4 * block);
      unrolled<4>([&](int k) {
        float& x = out_.recent[4 * block + k];
        x = within(x * scale[half_of(k)], largest_e4m3 * weight.of[half_of(k)]) *
            unit_for(k % 2 == 0 ? pair.x : pair.y, largest_e4m3);
      });
    });
    scale[0] = scale[1] = 1;
  }

  const KernelParams& params_;
  const Params& common_;
  Memory<K>& memory_;
  Consumer consumer_;
  StepCursor<tiling, Memory<K>> cursor_;
  PingPong<tiling.groups, tiling.has(ping_pong)> ping_pong_;

  float unit_ = 0;      // of e4m3 scores, before any cap
  int steps_left_ = 0;  // until the next promotion
  bool values_landed_ = false;
  Softmax softmax_;
  LongSums<tiling.dim_v> out_;
};

}  // namespace regard::hopper::eight_bit
