// `regard check`: runs the conformance cases, and prints the report.
#include "conformance/check.hpp"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "base/error.hpp"
#include "cli/commands.hpp"
#include "cli/json.hpp"

namespace regard::cli {
namespace {

using namespace conformance;

constexpr double quick_budget = 6e8;    // in multiply-adds
constexpr int64_t failures_shown = 10;  // for each target

struct Settings {
  std::vector<std::string> backends;
  std::string only;
  uint64_t seed = 0;
  bool large = false, quick = false, list = false, verbose = false, json = false;
  CheckOptions options;
};

std::vector<Flag> flags_for(Settings& settings) {
  using Text = const std::string&;
  CheckOptions& options = settings.options;
  const auto count = [](Text text, int low) { return static_cast<int>(parse_integer(text, low, 1000)); };
  return {{"backend", "NAME", "NAME and its variants, NAME:VARIANT, NAME: alone, or auto; may be repeated",
           [&](Text t) { settings.backends.push_back(t); }},
          {"only", "REGEX", "the cases in whose names this is found", [&](Text t) { settings.only = t; }},
          {"seed", "N", "other data, sizes and combinations of options",
           [&](Text t) { settings.seed = parse_integer(t, 0, INT64_MAX); }},
          switch_flag("quick", "a few small cases, for sanitizers and emulators", settings.quick),
          switch_flag("large", "instead, the cases with billions of elements", settings.large),
          {"repeats", "N", "runs of each case that must give the same bits; by default 2 on a GPU",
           [&, count](Text t) { options.trial.repeats = count(t, 1) - 1; }},
          {"jobs", "N", "cases in flight; by default one for each processor",
           [&, count](Text t) { options.jobs = count(t, 1); }},
          {"timeout", "SECONDS", "when a GPU kernel counts as hung; by default 10",
           [&, count](Text t) { options.trial.timeout = count(t, 1); }},
          switch_flag("list", "print the cases' names, and run nothing", settings.list),
          switch_flag("verbose", "print every failure, and every kernel that ran", settings.verbose),
          json_flag(settings.json)};
}

std::vector<Case> select_cases(const Settings& settings) {
  if (settings.large && settings.quick) throw UsageError("--large and --quick exclude each other");
  std::vector<Case> cases =
      matching(settings.large ? large_cases(settings.seed) : standard_cases(settings.seed), settings.only);
  if (cases.empty()) throw UsageError(sentence("no case matches '", settings.only, "'"));
  if (settings.quick) cases = within_budget(std::move(cases), quick_budget);
  if (cases.empty())
    throw UsageError(sentence("the cases that match '", settings.only, "' are too large for --quick"));
  return cases;
}

// The names given to --backend on which no case ran. With no names, it is enough that any back end ran one.
std::vector<std::string> find_unchecked(const std::vector<std::string>& names,
                                        const std::vector<Target>& targets, const Report& report) {
  std::vector<Target> ran = targets;
  std::erase_if(ran, [&](const Target& target) {
    const Tally& tally = report.tallies.at(target.name);
    return tally.passed + tally.failed == 0;
  });
  if (names.empty() && ran.empty()) return {"any back end"};
  std::vector<std::string> unchecked = names;
  std::erase_if(unchecked, [&](const std::string& name) {
    return std::ranges::any_of(ran, [&](const Target& target) { return target.is_named_by(name); });
  });
  return unchecked;
}

void list(const std::vector<Case>& cases, bool json) {
  std::vector<Json> names;
  for (const Case& spec : cases) {
    names.emplace_back(name_of(spec));
    if (!json) std::puts(name_of(spec).c_str());
  }
  if (json) Json::object({{"cases", Json::array(names)}}).print();
}

void print_counts(const char* title, const Counts& counts, const char* separator = ", ") {
  std::string text;
  for (const auto& [name, count] : counts)
    text += sentence(text.empty() ? "" : separator, name, " (", count, ')');
  if (!text.empty()) std::printf("  %s: %s\n", title, text.c_str());
}

void print(const std::string& target, const Tally& tally, bool verbose) {
  std::string line = sentence(target, ": ", tally.passed, " passed, ", tally.failed, " failed, on ",
                              tally.kernels.size(), " kernels");
  if (!tally.error_ratios.empty()) line += "; error/bound";
  std::fputs(line.c_str(), stdout);
  for (const auto& [result, error_ratio] : tally.error_ratios)
    std::printf(" %s %.2f", result.c_str(), error_ratio);
  std::puts("");
  print_counts("refused", tally.refused);
  if (!tally.wrongly_refused.empty())
    std::printf("  FAIL: it should have run %zu of those, such as %s\n", tally.wrongly_refused.size(),
                tally.wrongly_refused[0].c_str());
  print_counts("not run", tally.not_run);
  if (verbose) print_counts("kernels", tally.kernels, "\n           ");
}

void print_missing_devices() {
  for (const regard_backend_info& info : describe_backends()) {
    if (info.state == REGARD_NO_DEVICE) std::printf("%s: not checked: %s\n", info.name, info.detail);
  }
}

Json to_json(const Report& report, size_t cases, double seconds) {
  Json::Members targets;
  for (const auto& [name, tally] : report.tallies) {
    targets.emplace_back(name, Json::object({{"passed", tally.passed},
                                             {"failed", tally.failed},
                                             {"refused", Json::of(tally.refused)},
                                             {"wrongly_refused", Json::array({tally.wrongly_refused.begin(),
                                                                              tally.wrongly_refused.end()})},
                                             {"not_run", Json::of(tally.not_run)},
                                             {"kernels", Json::of(tally.kernels)},
                                             {"error_shares", Json::of(tally.error_ratios)}}));
  }
  std::vector<Json> failures;
  failures.reserve(report.failures.size());
  for (const Failure& failure : report.failures) {
    failures.push_back(Json::object({{"target", failure.target},
                                     {"case", failure.case_name},
                                     {"kernel", failure.kernel},
                                     {"complaint", failure.complaint},
                                     {"foreign", failure.foreign}}));
  }
  return Json::object({{"passed", report.passed()},
                       {"cut_short", report.cut_short},
                       {"unchecked", Json::array({report.unchecked.begin(), report.unchecked.end()})},
                       {"cases", cases},
                       {"seconds", seconds},
                       {"disagreement", report.disagreement},
                       {"targets", Json::object(targets)},
                       {"failures", Json::array(failures)}});
}

// Shows failures as they come, and the summary at the end.
class Progress {
 public:
  explicit Progress(const Settings& settings) : settings_(settings) {}

  void add(const Report& latest, const Report& total) {
    ++cases_;
    for (const Failure& failure : latest.failures) {
      const bool shown =
          settings_.verbose || latest.cut_short || total.tallies.at(failure.target).failed <= failures_shown;
      if (shown && !settings_.json) std::puts(failure.line().c_str());
      std::fflush(stdout);
    }
    // Exits without joining the other threads, which may be stuck on the GPU for good.
    if (total.cut_short) std::_Exit(finish(total));
  }

  int finish(const Report& report) const {
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    if (settings_.json) {
      to_json(report, cases_, seconds).print();
    } else {
      for (const auto& [target, tally] : report.tallies) print(target, tally, settings_.verbose);
      if (settings_.backends.empty()) print_missing_devices();
      for (const std::string& name : report.unchecked) std::printf("FAIL: no case ran on %s\n", name.c_str());
      if (report.cut_short) std::puts("The GPU failed, so the check stopped early.");
      std::printf("%s: %zu cases in %.1f s; passing results differ by at most %.2f of what the rule allows\n",
                  report.passed() ? "PASSED" : "FAILED", cases_, seconds, report.disagreement);
    }
    std::fflush(stdout);
    return report.passed() ? exit_success : exit_failure;
  }

 private:
  const Settings& settings_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  size_t cases_ = 0;
};

}  // namespace

int check(std::span<char*> arguments) {
  Settings settings;
  if (!parse_flags(arguments,
                   "Compares every usable back end and variant with float64, by the accuracy rule.",
                   flags_for(settings))) {
    return exit_success;
  }
  const std::vector<Case> cases = select_cases(settings);
  if (settings.list) {
    list(cases, settings.json);
    return exit_success;
  }
  if (settings.large) {
    settings.options.jobs = std::max(settings.options.jobs, 1);
    settings.options.trial.repeats = settings.options.trial.repeats.value_or(0);
    settings.options.trial.threads = 0;
  }
  Progress progress(settings);
  settings.options.observer = [&](const Report& latest, const Report& total) { progress.add(latest, total); };
  const std::vector<Target> targets = find_targets(settings.backends);
  Report report = run_check(cases, targets, settings.options);
  report.unchecked = find_unchecked(settings.backends, targets, report);
  return progress.finish(report);
}

}  // namespace regard::cli
