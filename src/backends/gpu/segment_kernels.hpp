// Turns segment ids into `SegmentToken`s, through a hash table for each batch entry. `FindRuns` records each
// id's first and last token, and `ResolveTokens` then looks each token up. The index of an id's bucket serves
// as its segment number.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/elements.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "semantics/index_faults.hpp"
#include "semantics/segments.hpp"

namespace regard::gpu {

// An empty bucket is all zeros. Both ends of a run are stored so that an atomic max extends them.
struct SegmentBucket {
  struct Ends {
    int32_t from_limit;  // INT32_MAX less the beginning
    int32_t end;
  };
  uint64_t id;
  Ends queries, keys;
};

// What is wrong with one sequence's segments. It starts as zeros, and any lane that finds something stores
// it.
struct alignas(16) SegmentFindings {
  IndexFault fault;
  int32_t padded[2];  // by `Role`: whether the side has id 0
};

struct SegmentParams {
  Problem problem;
  SegmentBucket* table = nullptr;  // [batch][buckets]
  int32_t buckets = 0;
  int32_t blocks_per_entry = 0;
  SegmentToken* queries = nullptr;
  SegmentToken* keys = nullptr;
  SegmentFindings* findings = nullptr;  // [batch]
};

// One lane's work on one token. The lanes of a batch entry take its queries first, and then its keys.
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
    SegmentBucket& bucket =
        buckets()[probe(id, [&](uint64_t* held) { return Arch::compare_and_swap(held, 0, id); })];
    SegmentBucket::Ends& run = is_query_ ? bucket.queries : bucket.keys;
    if (begins) Arch::atomic_max(&run.from_limit, static_cast<int32_t>(INT32_MAX - index_));
    if (ends) Arch::atomic_max(&run.end, static_cast<int32_t>(index_ + 1));
  }

  REGARD_DEVICE void resolve() const {
    if (index_ >= side().max_length) return;
    SegmentToken token;
    if (const uint64_t id = id_at(index_); id != 0) {
      const int32_t segment = probe(id, [](const uint64_t* held) { return Arch::load(held); });
      const SegmentBucket bucket = Arch::load(&buckets()[segment]);
      token = resolve_token(params_.problem, role(), batch_, static_cast<int32_t>(index_), segment,
                            run_of(bucket.queries), run_of(bucket.keys));
      check(id, run_of(is_query_ ? bucket.queries : bucket.keys));
    } else if (index_ < length_) {
      Arch::store(&params_.findings[batch_].padded[static_cast<int>(role())], 1);
    }
    SegmentToken* tokens = is_query_ ? params_.queries : params_.keys;
    Arch::store(tokens + int64_t{batch_} * side().max_length + index_, token);
  }

 private:
  REGARD_DEVICE static Run run_of(SegmentBucket::Ends ends) {
    return ends.end == 0 ? Run{} : Run{INT32_MAX - ends.from_limit, ends.end};
  }

  REGARD_DEVICE void check(uint64_t id, Run run) const {
    const auto report = [&](Rule rule, int64_t value) {
      store_fault<Arch>(&params_.findings[batch_].fault, {rule, role(), batch_, value});
    };
    if (params_.problem.segments_are_runs() && index_ != run.begin && id != id_at(index_ - 1))
      report(Rule::run, static_cast<int64_t>(id));
    const IndexView& positions = side().positions;
    if (positions.given() && !is_position(positions(batch_, index_)))
      report(Rule::position, positions(batch_, index_));
  }

  REGARD_DEVICE Role role() const { return is_query_ ? Role::query : Role::key; }
  REGARD_DEVICE const Side& side() const { return side_of(params_.problem, role()); }
  REGARD_DEVICE SegmentBucket* buckets() const { return params_.table + int64_t{batch_} * params_.buckets; }

  REGARD_DEVICE uint64_t id_at(int64_t index) const {
    return index >= 0 && index < length_ ? side().segment_ids(batch_, index) : 0;
  }

  // Linear probing: the first bucket, from the id's hash on, for which `holder` returns that id or 0.
  template <class Holder>
  REGARD_DEVICE int32_t probe(uint64_t id, Holder holder) const {
    constexpr uint64_t golden_ratio = 0x9E3779B97F4A7C15U;
    auto bucket = static_cast<int32_t>((id * golden_ratio >> 32) * params_.buckets >> 32);
    for (int32_t tries = 1; tries < params_.buckets; ++tries) {
      const uint64_t held = holder(&buckets()[bucket].id);
      if (held == id || held == 0) break;
      bucket = bucket + 1 < params_.buckets ? bucket + 1 : 0;
    }
    return bucket;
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
