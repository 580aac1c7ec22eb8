// Segment ids become `SegmentToken`s through a hash table for each batch entry: one kernel enters the ends
// of every run, and the next looks each token up. An id's slot is its segment number.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "semantics/segments.hpp"

namespace regard::gpu {

// All zeros is an empty slot, and both ends of a run only ever grow.
struct SegmentSlot {
  struct Ends {
    int32_t from_limit;  // INT32_MAX less the beginning
    int32_t end;
  };
  uint64_t id;
  Ends queries, keys;
};

struct SegmentParams {
  Problem problem;
  SegmentSlot* table = nullptr;  // [batch][slots]
  int32_t slots = 0;
  int32_t blocks_per_entry = 0;
  SegmentToken* queries = nullptr;
  SegmentToken* keys = nullptr;
};

// A lane's token: a batch entry's queries come first, and then its keys.
template <class Arch>
class SegmentLane {
 public:
  REGARD_DEVICE SegmentLane(const SegmentParams& params, int64_t block)
      : params_(params), batch_(static_cast<int32_t>(block / params.blocks_per_entry)) {
    index_ = block % params.blocks_per_entry * SmallKernel::waves * Arch::wave_size + Arch::thread();
    is_query_ = index_ < params.problem.queries.max_length;
    if (!is_query_) index_ -= params.problem.queries.max_length;
    length_ = span_of(side(), batch_).length;
  }

  REGARD_DEVICE void enter_run_ends() const {
    const uint64_t id = id_at(index_);
    const bool begins = id != id_at(index_ - 1);
    const bool ends = id != id_at(index_ + 1);
    if (id == 0 || (!begins && !ends)) return;
    SegmentSlot& slot =
        slots()[probe(id, [&](uint64_t* held) { return Arch::compare_and_swap(held, 0, id); })];
    SegmentSlot::Ends& run = is_query_ ? slot.queries : slot.keys;
    if (begins) Arch::atomic_max(&run.from_limit, static_cast<int32_t>(INT32_MAX - index_));
    if (ends) Arch::atomic_max(&run.end, static_cast<int32_t>(index_ + 1));
  }

  REGARD_DEVICE void resolve() const {
    if (index_ >= side().max_length) return;
    SegmentToken token;
    if (const uint64_t id = id_at(index_); id != 0) {
      const int32_t segment = probe(id, [](const uint64_t* held) { return Arch::load(held); });
      const SegmentSlot slot = Arch::load(&slots()[segment]);
      token = resolve_token(params_.problem, is_query_ ? Role::query : Role::key, batch_,
                            static_cast<int32_t>(index_), segment, run_of(slot.queries), run_of(slot.keys));
    }
    SegmentToken* tokens = is_query_ ? params_.queries : params_.keys;
    Arch::store(tokens + int64_t{batch_} * side().max_length + index_, token);
  }

 private:
  REGARD_DEVICE static Run run_of(SegmentSlot::Ends ends) {
    return ends.end == 0 ? Run{} : Run{INT32_MAX - ends.from_limit, ends.end};
  }

  REGARD_DEVICE const Side& side() const {
    return is_query_ ? params_.problem.queries : params_.problem.keys;
  }
  REGARD_DEVICE SegmentSlot* slots() const { return params_.table + int64_t{batch_} * params_.slots; }

  REGARD_DEVICE uint64_t id_at(int64_t index) const {
    return index >= 0 && index < length_ ? side().segment_ids(batch_, index) : 0;
  }

  // The first slot from the id's own on for which `holder` gives that id or 0.
  template <class Holder>
  REGARD_DEVICE int32_t probe(uint64_t id, Holder holder) const {
    constexpr uint64_t golden_ratio = 0x9E3779B97F4A7C15U;
    auto slot = static_cast<int32_t>((id * golden_ratio >> 32) * params_.slots >> 32);
    for (int32_t tries = 1; tries < params_.slots; ++tries) {
      const uint64_t held = holder(&slots()[slot].id);
      if (held == id || held == 0) break;
      slot = slot + 1 < params_.slots ? slot + 1 : 0;
    }
    return slot;
  }

  const SegmentParams& params_;
  int32_t batch_;
  int32_t length_;
  int64_t index_;
  bool is_query_;
};

template <class Arch>
struct FindRuns : SmallKernel {
  using Params = SegmentParams;
  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    SegmentLane<Arch>(params, block).enter_run_ends();
  }
};

template <class Arch>
struct ResolveTokens : SmallKernel {
  using Params = SegmentParams;
  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    SegmentLane<Arch>(params, block).resolve();
  }
};

}  // namespace regard::gpu
