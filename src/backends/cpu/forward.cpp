// Forward's tasks. A query's result depends on its panel and on how its keys are split, which follow from its
// own sequence alone. The thread count only decides how many panels make a task.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/entries.hpp"
#include "backends/cpu/lookahead.hpp"
#include "backends/cpu/passes.hpp"
#include "backends/cpu/scratch.hpp"

namespace regard::cpu {
namespace {

// Enough tasks that the last ones can even out the threads' loads.
constexpr int tasks_per_thread = 6;
// A decoding task reads the faster, the more neighbouring heads it has.
constexpr int decoding_tasks_per_thread = 2;

// Where few queries meet many keys, the keys are split into parts whose results are merged.
struct KeySplit {
  int32_t part_keys = 0;
  Interval parts;

  KeySplit(const Call& call, const Entry& entry) {
    const Problem& problem = call.problem;
    if (call.operation != Operation::forward) return;
    const Interval queries{0, entry.queries()};
    const Interval seen = keys_seen(problem, entry, queries);
    // With 32 keys to a row or more, the partial results are small beside the values.
    constexpr int64_t unit = std::lcm(prefill_block_keys, max_block_keys);
    const int64_t rows = lesser<int64_t>(int64_t{queries.size()} * problem.group, INT32_MAX / 64);
    const int64_t sparsity = seen.size() / greater(keys_visited(problem, entry, queries), 1);
    part_keys = static_cast<int32_t>(lesser<int64_t>(round_up(32 * rows, unit) * sparsity, INT32_MAX));
    if (part_keys > 0) parts = seen.tiles_touched(part_keys);
  }

  int32_t count() const { return greater(parts.size(), 1); }
};

class ForwardPass {
 public:
  ForwardPass(const Call& call, const Kernels& kernels, int threads)
      : call_(call),
        problem_(call.problem),
        kernels_(kernels),
        entries_(problem_),
        threads_(threads, entries_.work()) {}

  void run() {
    write_padding();
    Scratch scratch;
    int64_t floats = 0;
    for (const Entry& entry : entries_.all()) floats += partials_needed(entry, KeySplit(call_, entry));
    partials_ = scratch.take<float>(floats);
    for (const Entry& entry : entries_.all()) plan(entry);

    std::ranges::stable_sort(tasks_, std::greater{}, &WeighedTask::work);
    threads_.for_each_looking_ahead(std::ssize(tasks_), [&](int64_t n, int64_t next) {
      run_task(tasks_[n].task, next >= 0 ? &tasks_[next].task : nullptr);
    });
    threads_.for_each(std::ssize(merges_), [&](int64_t n) { kernels_.merge(call_, merges_[n]); });
  }

 private:
  struct WeighedTask {
    ForwardTask task;
    double work;
  };

  void write_padding() const {
    fill_query_padding(result(), problem_.dim_v, 0);
    if (call_.operation == Operation::tangent) return fill_query_padding(call_.tangents.tlse, 1, 0);
    fill_query_padding(call_.outputs.lse, 1, -infinity);
    fill_query_padding(call_.outputs.stats, 2, 0);
    fill_query_padding(call_.outputs.max_scores, 1, -infinity);
  }

  const View& result() const {
    return call_.operation == Operation::forward ? call_.outputs.out : call_.tangents.tout;
  }

  void run_task(ForwardTask task, const ForwardTask* next) const {
    Prefetcher ahead;
    const bool is_forward = call_.operation == Operation::forward;
    const bool decodes = task.entry->decodes(problem_);
    const bool prefills = is_forward && !decodes;  // and so fetches its own panels, one at a time
    const int block_keys = forward_block_keys(problem_, is_forward && decodes);
    if (next != nullptr && !decodes) {
      const Interval first_block = part_of(next->keys, block_keys, next->keys.begin / block_keys);
      const Panel first_panel = panels_of(*next->entry).panel(next->kv_heads.begin, next->panels.first);
      expect_k_and_v(ahead, problem_, *next->entry, next->kv_heads, first_block);
      expect_queries(ahead, *next->entry, problem_.q, problem_.dim,
                     prefills ? first_panel : bounds_of(*next));
    }
    if (task.partials == nullptr && !prefills)
      expect_queries(ahead, *task.entry, result(), problem_.dim_v, bounds_of(task));
    const std::vector<Interval> blocks =
        entries_.index_of(*task.entry).blocks_seen(bounds_of(task), task.keys, block_keys);
    task.blocks = {blocks.data(), static_cast<int32_t>(blocks.size())};
    kernels_.forward(call_, task, ahead);
  }

  PanelGrid panels_of(const Entry& entry) const {
    return {entry.queries(), problem_.group, forward_panel_rows(problem_)};
  }
  Panel bounds_of(const ForwardTask& task) const {
    return panels_of(*task.entry).bounds(task.kv_heads, task.panels);
  }

  void fill_query_padding(const View& view, int32_t columns, float value) const {
    fill_padding(threads_, problem_, problem_.queries, view, problem_.heads, columns, value);
  }

  int64_t partials_needed(const Entry& entry, const KeySplit& split) const {
    if (split.count() == 1) return 0;
    return int64_t{split.count()} * problem_.heads * entry.queries() * partial_floats(problem_);
  }

  void plan(const Entry& entry) {
    if (entry.queries() == 0) return;
    const PanelGrid grid = panels_of(entry);
    const KeySplit split(call_, entry);
    const int64_t most = panels_per_task(entry, grid, split);
    if (split.count() == 1) {
      add_tasks({.entry = &entry, .keys = {0, entry.keys()}}, grid, most);
      return;
    }
    for (int32_t head = 0; head < problem_.heads; ++head)
      merges_.push_back({&entry, head, partials_, split.count()});
    for (int32_t part = split.parts.begin; part < split.parts.end; ++part) {
      const Interval keys = part_of({0, entry.keys()}, split.part_keys, part);
      add_tasks({.entry = &entry, .keys = keys, .partials = partials_}, grid, most);
      partials_ += partials_needed(entry, split) / split.count();
    }
  }

  // A task's panels share the packing of the keys. So it gets as many as the cache holds, unless that would
  // leave threads idle.
  int64_t panels_per_task(const Entry& entry, const PanelGrid& grid, const KeySplit& split) const {
    const int row_bytes = (problem_.dim * kernels_.operand_bytes + (problem_.dim_v + line_floats) * 4) *
                          (has_tangents(call_.operation) ? 2 : 1);
    // In decode a panel is a head. Once a task's heads cover 4 KiB of each key, more do not speed its reads.
    const int64_t fitting = entry.decodes(problem_)
                                ? ceil_div(4096, problem_.dim * size_of(problem_.k.dtype))
                                : greater(kernels_.task_bytes / (grid.rows() * row_bytes), 4);
    if (threads_.count() == 1) return fitting;
    const double panel_work =
        work_of_head(problem_, entry) / static_cast<double>(grid.count() * split.count());
    const int tasks =
        threads_.count() * (entry.decodes(problem_) ? decoding_tasks_per_thread : tasks_per_thread);
    const double fair = std::round(entries_.work() / tasks / panel_work);
    return static_cast<int64_t>(clamped(fair, 1.0, static_cast<double>(fitting)));
  }

  // Covers all heads and panels for the keys of `task`. Where a task holds whole heads it takes neighbours,
  // whose keys often lie side by side.
  void add_tasks(ForwardTask task, const PanelGrid& grid, int64_t most_panels) {
    const auto even_size = [](int64_t total, int64_t most) { return ceil_div(total, ceil_div(total, most)); };
    const Interval keys = task.keys;

    const int64_t panels = even_size(grid.count(), most_panels);
    const auto heads =
        static_cast<int32_t>(even_size(problem_.kv_heads, greater<int64_t>(most_panels / grid.count(), 1)));
    for (int64_t first = 0; first < grid.count(); first += panels) {
      task.panels = {first, static_cast<int32_t>(lesser(panels, grid.count() - first))};
      const Interval queries = grid.bounds({0, 1}, task.panels).queries;
      const Interval seen = keys_seen(problem_, *task.entry, queries) & keys;
      const double visited = lesser(keys_visited(problem_, *task.entry, queries), seen.size());
      task.keys = seen.empty() ? Interval{} : Interval{seen.begin / line_floats * line_floats, seen.end};
      for (int32_t part = 0; part < ceil_div(problem_.kv_heads, heads); ++part) {
        task.kv_heads = part_of({0, problem_.kv_heads}, heads, part);
        tasks_.push_back({task, visited * task.kv_heads.size() * task.panels.count * grid.rows()});
      }
    }
  }

  const Call& call_;
  const Problem& problem_;
  const Kernels& kernels_;
  Entries entries_;
  Threads threads_;
  std::vector<WeighedTask> tasks_;
  std::vector<MergeTask> merges_;
  float* partials_ = nullptr;  // those not yet given to a task
};

}  // namespace

void run_forward(const Call& call, const Kernels& kernels, int threads) {
  ForwardPass(call, kernels, threads).run();
}

}  // namespace regard::cpu
