#include "conformance/cases/cases.hpp"

#include <algorithm>
#include <map>
#include <regex>

#include "base/error.hpp"
#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {

// The simplest come first, so that the first failure shown is the easiest to understand.
std::vector<Case> standard_cases(uint64_t seed) {
  Catalogue catalogue(seed);
  add_plain_cases(catalogue);
  add_option_cases(catalogue);
  add_decode_cases(catalogue);
  add_short_cases(catalogue);
  add_step_cases(catalogue);
  add_cache_cases(catalogue);
  add_tangent_cases(catalogue);
  add_block_cases(catalogue);
  add_function_cases(catalogue);
  add_eight_bit_cases(catalogue);
  add_hard_cases(catalogue);
  add_padding_cases(catalogue);
  add_sweep(catalogue);
  return catalogue.take();
}

std::vector<Case> large_cases(uint64_t seed) {
  Catalogue catalogue(seed);
  add_large_cases(catalogue);
  return catalogue.take();
}

std::vector<Case> matching(std::vector<Case> cases, const std::string& pattern) {
  std::regex expression;
  try {
    expression = pattern;
  } catch (const std::regex_error& error) {
    fail(REGARD_INVALID_VALUE, "'", pattern, "' is not a regular expression: ", error.what());
  }
  std::erase_if(cases, [&](const Case& spec) { return !std::regex_search(name_of(spec), expression); });
  return cases;
}

std::vector<Case> within_budget(std::vector<Case> cases, double budget) {
  constexpr double fewest_cases = 40;
  std::erase_if(cases, [&](const Case& spec) { return cost_of(spec) > budget / fewest_cases; });
  // Every kind gets its first case before any gets a second.
  std::ranges::stable_sort(cases, {}, &Case::seed);
  std::map<std::string, int> earlier;
  std::multimap<int, Case> by_turn;
  for (Case& spec : cases) {
    const int turn = earlier[spec.kind]++;
    spec.repeats = std::min(spec.repeats, 1);
    by_turn.emplace(turn, std::move(spec));
  }
  std::vector<Case> chosen;
  for (auto& [turn, spec] : by_turn) {
    if (cost_of(spec) > budget) continue;
    budget -= cost_of(spec);
    chosen.push_back(std::move(spec));
  }
  return chosen;
}

}  // namespace regard::conformance
