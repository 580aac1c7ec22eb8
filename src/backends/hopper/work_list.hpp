// The work list: the order in which sequences are worked on, and the number of parts that each one's keys are
// split into (split-KV). small/work_list.cu makes it on the device from the current lengths, by the rules
// here.
//
// Compute-bound sequences, such as prompts, form one *queue*, and memory-bound ones, such as decodes,
// another. Each queue starts with blocks in proportion to its work, so that the two kinds of work overlap. A
// block whose queue is empty joins the other.
#pragma once

#include "backends/gpu/parts.hpp"
#include "semantics/sequence.hpp"

namespace regard::hopper {

// One entry of the list. An extra entry follows the last, whose `items_before` is the number of all items.
struct alignas(8) ListedSequence {
  int32_t items_before;
  int32_t batch;
  int32_t tiles;
  int32_t streamed;  // tokens of the other side
  int32_t parts;
  int32_t first_buffer;  // of its split-KV buffers: one for each query of each part
};

struct Queue {
  int32_t first_sequence;  // in the list
  int32_t first_item;
  int32_t blocks;     // how many start in this queue, each with one item that it need not claim
  int32_t next_item;  // the next to be claimed
  int32_t end_item;
};

struct WorkList {
  ListedSequence* sequences = nullptr;
  Queue* queues = nullptr;  // two: the compute-bound queue, then the memory-bound one
  // How many queries the merge kernel must join.
  int32_t* join_count = nullptr;
  // Tells the last block to finish that it must reset the queues.
  uint32_t* finished_blocks = nullptr;
};

// Estimates of the time that some work spends in matrix products and in memory traffic, summed over
// multiprocessors. The unit is a quarter of the time that one warpgroup takes for a step.
struct Load {
  float products = 0;
  float memory = 0;

  REGARD_INLINE float time() const { return greater(products, memory); }
};

struct SequenceLoad : Load {
  int32_t tokens = 0;  // on the own side
  // How many of the other side's tokens any own token sees.
  int32_t streamed = 0;
  int32_t tiles = 0;
  int32_t steps = 0;  // of its longest item
  int32_t step_time = 0;

  // Work near the balance counts as compute-bound, since memory-bound work is better at filling the tail.
  REGARD_INLINE bool bound_by_products() const { return 3 * products > 2 * memory; }
};

// The cost model and the policy for splits, which the host and the device share.
struct WorkRules {
  // A tile of keys and values comes from memory in about the time that three warpgroups multiply it.
  static constexpr int32_t tile_memory_time = 13;
  // Starting an item and writing its results take about this many steps.
  static constexpr int32_t item_steps = 2;
  static constexpr int32_t least_part_steps = 4;
  static constexpr int32_t most_parts = 64;
  // With `deterministic`, only a sequence of few queries is split, and only its own lengths decide how.
  static constexpr int32_t fixed_part_steps = 8;
  static constexpr int32_t most_fixed_parts = 16;
  static constexpr int32_t most_fixed_buffers = 32;

  Problem problem;
  bool owns_queries = true;
  int32_t blocks = 0;
  int32_t head_sets = 0;
  gpu::Divisor group_tokens, tile_tokens, columns;
  // How many split-KV buffers there are, each for one query of one part. With none, no keys are split.
  int32_t buffers = 0;

  REGARD_INLINE SequenceLoad load_of(int32_t batch) const {
    const Sequence sequence = sequence_of(problem, batch);
    const int32_t tokens = (owns_queries ? sequence.queries : sequence.keys).length;
    if (tokens == 0) return {};
    const BandMask mask =
        owns_queries ? sequence.keys_seen(problem.band) : sequence.queries_seeing(problem.band);
    const int32_t in_tile = lesser(tokens, tile_tokens.value());
    const int32_t streamed = mask.of_any({0, tokens}).size();
    const int32_t tiles = tile_tokens.units_in(tokens);
    const int32_t middle = (tokens - in_tile) / 2;
    const int32_t mean_steps = columns.units_in(mask.of_any({middle, middle + in_tile}).size()) + item_steps;
    const float tiles_moved = real(problem.kv_heads) * real(columns.units_in(streamed)) +
                              real(problem.heads) * real(tokens) / real(columns.value());
    return {{real(head_sets) * real(mean_steps) * (4 * real(group_tokens.units_in(tokens)) + real(tiles)),
             tiles_moved * tile_memory_time},
            tokens,
            streamed,
            tiles,
            steps_of(streamed, in_tile),
            4 * group_tokens.units_in(in_tile) + 1};
  }

  // The most steps that an item of `tokens` own tokens can take.
  REGARD_INLINE int32_t steps_of(int32_t streamed, int32_t tokens) const {
    return columns.units_in(
        static_cast<int32_t>(lesser<int64_t>(streamed, problem.band.left + problem.band.right + tokens)));
  }

  // The time of a sequence's longest item if it is not split, on a busy GPU.
  REGARD_INLINE static float item_time(const SequenceLoad& load) {
    return real(load.steps) * real(load.bound_by_products() ? load.step_time : tile_memory_time);
  }

  // How many parts to split a sequence's keys into. Each sequence gets at most its share of the buffers, so
  // the sum of parts times tokens over the split sequences never exceeds `buffers`.
  REGARD_INLINE int32_t parts_of(const SequenceLoad& load, const Load& total) const {
    if (buffers == 0 || load.tokens == 0) return 1;
    if (problem.deterministic) {
      return greater(
          lesser(load.steps / fixed_part_steps, lesser(most_fixed_parts, most_fixed_buffers / load.tokens)),
          1);
    }
    if (load.steps < 2 * least_part_steps || 2 * item_time(load) * real(blocks) <= total.time()) return 1;
    const float share = load.products / total.products;
    const auto buffered = static_cast<int32_t>(0.99F * share * real(buffers)) / load.tokens;
    return quickest_parts(load, total, lesser(lesser(load.steps / least_part_steps, buffered), most_parts));
  }

  // How many blocks start in the compute-bound queue. It gets more than its share, so that it ends first.
  // Ending early costs nothing, since half of the multiprocessors are enough to keep memory busy.
  REGARD_INLINE int32_t blocks_for_products(float products, const Load& total) const {
    if (products == 0) return 0;
    const float share = products / total.time();
    return lesser(static_cast<int32_t>(greater(1.05F * share, lesser(2 * share, 0.4F)) * real(blocks)) + 1,
                  blocks);
  }

 private:
  REGARD_INLINE static float real(int32_t count) { return static_cast<float>(count); }

  // The number of parts, up to `most`, that ends a sequence soonest. Its items are taken to run in waves on
  // its share of the blocks, so the best number is one that fills the last wave.
  REGARD_INLINE int32_t quickest_parts(const SequenceLoad& load, const Load& total, int32_t most) const {
    const float own_time = load.bound_by_products() ? load.products : load.memory;
    const float rounds_per_part =
        real(load.tiles) * real(head_sets) / (own_time / total.time() * real(blocks));
    // Writing a part's results and merging them moves as much as a tile of keys for each 64 rows.
    const float merging = real(lesser(load.tokens, tile_tokens.value())) / real(group_tokens.value());
    int32_t best = 1;
    float least = infinity;
    for (int32_t parts = 1; parts <= most; ++parts) {
      const float count = real(parts);
      const float time = __builtin_ceilf(rounds_per_part * count - 0.001F) *
                         (real(load.steps) / count + 1 + (parts > 1 ? merging : 0));
      if (time > 0.97F * least) continue;  // more parts must gain clearly
      best = parts;
      least = time;
    }
    return best;
  }
};

// How many split-KV buffers to take from the workspace, for the most tokens and the longest keys that the
// call has room for. Returns 0 if no split could pay.
int32_t buffers_for_parts(const WorkRules& rules);

}  // namespace regard::hopper
