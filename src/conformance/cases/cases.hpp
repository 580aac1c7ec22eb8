// The conformance cases. The seed chooses their data, their sizes round tile edges, and the sweep.
#pragma once

#include "conformance/case.hpp"

namespace regard::conformance {

std::vector<Case> standard_cases(uint64_t seed = 0);

// Those with billions of elements. Each may take 9 GB, so run them one at a time.
std::vector<Case> large_cases(uint64_t seed = 0);

// Those in whose names a regular expression is found.
std::vector<Case> matching(std::vector<Case> cases, const std::string& pattern);

// Small cases of as many kinds as possible, whose costs add up to at most `budget`.
std::vector<Case> within_budget(std::vector<Case> cases, double budget);

}  // namespace regard::conformance
