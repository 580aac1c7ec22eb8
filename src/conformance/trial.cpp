#include "conformance/trial.hpp"

#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "base/environment.hpp"
#include "base/error.hpp"

namespace regard::conformance {
namespace {

// One pass at a time runs on a GPU, so that a crash or a hang is blamed on the right one. Only passes with a
// score function share a turn, since each may spend seconds of it in the compiler.
struct GpuTurn {
  std::shared_mutex mutex;
  std::atomic<bool> lost = false;
};

GpuTurn& gpu_turn() {
  static GpuTurn turn;
  return turn;
}

void insist(const std::string& complaint, std::string_view context = "") {
  if (!complaint.empty()) throw std::runtime_error(sentence(context, complaint));
}

class Trial {
 public:
  Trial(Subject& subject, Resident& resident, const Target& target, const TrialOptions& options,
        Report& report)
      : subject_(subject),
        spec_(subject.spec()),
        resident_(resident),
        target_(target),
        options_(options),
        report_(report),
        tally_(report.tallies[target.name]) {}

  void run() {
    try {
      if (expects_error() ? check_error() : run_both_ways()) ++tally_.passed;
    } catch (const std::runtime_error& error) {
      if (!on_host() && gpu_is_lost() && !report_.cut_short) return;  // another trial's doing
      ++tally_.failed;
      const bool foreign = target_.has_known_fault(spec_, error.what());
      report_.failures.push_back({target_.name, name_of(spec_), running_, error.what(), foreign});
    }
  }

 private:
  bool on_host() const { return resident_.device().is_host(); }
  bool expects_error() const {
    const bool checks_indices = on_host() || environment_flag("REGARD_CHECK");
    return spec_.flaw == Flaw::extra_value || (spec_.flaw != Flaw::none && checks_indices);
  }
  Setting setting(bool deterministic) const { return {target_.backend(), deterministic, options_.threads}; }

  // Returns whether anything ran. Results on a CPU are always deterministic, so equal plans are run once.
  bool run_both_ways() {
    const auto plans = [&](bool deterministic) {
      const Setting way = setting(deterministic);
      return std::pair(resident_.plan(Pass::forward, way),
                       spec_.has_backward() ? resident_.plan(Pass::backward, way) : Plan{});
    };
    bool ran = false;
    for (const bool deterministic : {false, true}) {
      const auto [forward, backward] = plans(deterministic);
      if (!deterministic && on_host() && plans(true) == std::pair(forward, backward)) continue;
      if (!accepted(forward, "", deterministic)) continue;
      ran = true;
      run_pass(Pass::forward, forward, setting(deterministic));
      if (spec_.has_tangents()) {
        const Pass pass = spec_.tangent_writes_outputs ? Pass::tangent_with_outputs : Pass::tangent;
        const Plan tangent = resident_.plan(pass, setting(deterministic));
        if (!accepted(tangent, "tangent ", deterministic)) continue;
        run_pass(pass, tangent, setting(deterministic));
      }
      if (spec_.has_backward() && accepted(backward, "backward ", deterministic))
        run_pass(Pass::backward, backward, setting(deterministic));
      if (spec_.twin && deterministic) compare_with_twin(forward);
    }
    return ran;
  }

  // A case counts once among the refusals.
  bool accepted(const Plan& plan, const std::string& prefix, bool deterministic) {
    if (plan.runs()) return true;
    if (plan.status != REGARD_UNSUPPORTED) insist(plan.message, "a legal call is rejected: ");
    if (!std::exchange(refused_, true)) {
      ++tally_.refused[prefix + plan.refusal];
      if (target_.must_run(spec_, deterministic))
        tally_.wrongly_refused.push_back(name_of(spec_) + ": " + plan.message);
    }
    return false;
  }

  void run_pass(Pass pass, const Plan& plan, const Setting& way) {
    running_ = plan.kernel + (way.deterministic ? " (deterministic)" : "");
    ++tally_.kernels[plan.kernel];
    const std::vector<Field> fields = results_of(spec_, pass);
    resident_.reserve(pass, plan.workspace_bytes);
    execute(resident_, pass, way);
    if (!resident_.workspace_guards_hold(pass)) insist("wrote outside the workspace");

    std::string complaints;
    for (const Field field : fields) {
      const std::string complaint = judge(field, resident_.fetch(field));
      if (!complaint.empty()) complaints += (complaints.empty() ? "" : "; ") + complaint;
    }
    insist(complaints);
    if (pass != Pass::backward || way.deterministic) repeat(pass, way, fields);
  }

  std::string judge(Field field, const Tensor& result) {
    const int64_t strays = result.count_strays();
    if (strays != 0) return sentence("wrote ", strays, " bytes outside ", name_of_result(field));
    if (field == Field::stats || spec_.flaw != Flaw::none) return {};
    const Expected& expected = subject_.expected(field);
    const Comparison comparison = compare(spec_, field, expected, result);
    if (comparison.complaint.empty()) {
      double& error_ratio = tally_.error_ratios[name_of_result(field)];
      error_ratio = std::max(error_ratio, comparison.error_ratio);
      report_.disagreement = std::max(report_.disagreement, subject_.spread(field).add(expected, result));
    }
    return comparison.complaint;
  }

  // Runs the pass again, and compares the bits. On a CPU each run has another thread count.
  void repeat(Pass pass, Setting way, const std::vector<Field>& fields) {
    const int repeats = std::max(spec_.repeats, options_.repeats.value_or(on_host() ? 0 : 1));
    if (repeats == 0 || spec_.flaw != Flaw::none) return;
    ByField<Tensor> first;
    for (const Field field : fields) first[field] = resident_.fetched(field);
    for (int run = 0; run < repeats; ++run) {
      way.threads = run % 2 == 0 ? 2 : 5;
      execute(resident_, pass, way);
      for (const Field field : fields) {
        if (field != Field::stats)
          insist(compare_bits(field, first[field], resident_.fetch(field)), "not repeatable: ");
      }
    }
  }

  void compare_with_twin(const Plan& original) {
    Resident twin(subject_.twin(), resident_.device());
    const Plan plan = twin.plan(Pass::forward, setting(true));
    if (!accepted(plan, "twin ", true)) return;
    running_ = original.kernel + " and " + plan.kernel;
    twin.reserve(Pass::forward, plan.workspace_bytes);
    execute(twin, Pass::forward, setting(true));
    const Tensor& out = resident_.fetch(Field::out);
    const Tensor& twin_out = twin.fetch(Field::out);
    Tensor blend = out;
    std::vector<float> row(spec_.dim_v);
    for (int64_t b = 0; b < std::min(spec_.batch, twin.spec().batch); ++b) {
      const int64_t queries = spec_.query_span(b).length;
      if (queries != twin.spec().query_span(b).length ||
          spec_.key_span(b).length != twin.spec().key_span(b).length)
        continue;
      for (int64_t n = 0; n < spec_.heads * queries; ++n) {
        twin_out.read(subject_.twin().query_row(b, n / queries, n % queries), row);
        blend.write(subject_.inputs().query_row(b, n / queries, n % queries), row);
      }
    }
    insist(compare_bits(Field::out, out, blend), "bits depend on data outside the sequence: ");
  }

  // Returns whether the back end took the call far enough to find the error.
  bool check_error() {
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      if (pass == Pass::backward && !spec_.has_backward()) continue;
      const Plan plan = resident_.plan(pass, setting(false));
      if (plan.status == REGARD_UNSUPPORTED) return accepted(plan, "", false);
      resident_.reserve(pass, plan.workspace_bytes);
      try {
        execute(resident_, pass, setting(false));
        insist("a bad call is accepted");
      } catch (const StatusError& error) {
        if (error.status() != REGARD_INVALID_VALUE) throw;
      }
      for (const Field field : results_of(spec_, pass)) {
        const Tensor& result = resident_.fetch(field);
        insist(compare_bits(field, Tensor(result, poison), result), "a bad call writes: ");
      }
    }
    return true;
  }

  void execute(Resident& tensors, Pass pass, const Setting& way) {
    if (on_host()) {
      tensors.poison_outputs(pass);
      tensors.launch(pass, way);
      return;
    }
    if (spec_.launch == Launch::direct) tensors.poison_outputs(pass);
    std::shared_lock shared(gpu_turn().mutex, std::defer_lock);
    std::unique_lock alone(gpu_turn().mutex, std::defer_lock);
    spec_.function.given() && spec_.flaw == Flaw::none ? shared.lock() : alone.lock();
    if (gpu_turn().lost) fail(REGARD_DEVICE_ERROR, "the GPU is lost");
    try {
      launch_on_gpu(tensors, pass, way);
    } catch (const StatusError&) {
      wait_for_gpu();
      throw;
    }
    wait_for_gpu();
    // The pending error is taken under the lock, or it would fail another trial's call.
    const bool reported = regard_take_pending_error(tensors.device().id()) != REGARD_OK;
    if (reported != (spec_.flaw != Flaw::none))
      insist(reported ? sentence("sound indices are reported: ", regard_last_error())
                      : "bad indices go unreported");
  }

  void launch_on_gpu(Resident& tensors, Pass pass, const Setting& way) const {
    Work launch = [&] { tensors.launch(pass, way); };
    if (spec_.launch == Launch::late_stream) tensors.device().hold_up();
    if (spec_.launch == Launch::replayed) {
      tensors.zero_changing_inputs();
      launch = tensors.device().record(launch);
      launch();
      tensors.restore_changing_inputs();
    }
    if (spec_.launch != Launch::direct) tensors.poison_outputs(pass);
    launch();
  }

  void wait_for_gpu() {
    try {
      resident_.device().wait(options_.timeout);
    } catch (const StatusError&) {
      gpu_turn().lost = report_.cut_short = true;
      throw;
    }
  }

  Subject& subject_;
  const Case& spec_;
  Resident& resident_;
  const Target& target_;
  const TrialOptions& options_;
  Report& report_;
  Tally& tally_;
  std::string running_ = "no kernel";
  bool refused_ = false;
};

}  // namespace

const Expected& Subject::expected(Field field) {
  if (!expected_) expected_ = expect(inputs_);
  return (*expected_)[field];
}

const Inputs& Subject::twin() {
  if (!twin_) {
    Case other = spec();
    spec().twin(other);
    twin_.emplace(other);
  }
  return *twin_;
}

void run_trial(Subject& subject, Resident& resident, const Target& target, const TrialOptions& options,
               Report& report) {
  Trial(subject, resident, target, options, report).run();
}

bool gpu_is_lost() {
  const std::scoped_lock lock(gpu_turn().mutex);
  return gpu_turn().lost;
}

}  // namespace regard::conformance
