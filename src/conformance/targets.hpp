// What the cases run on: each usable back end, each of its variants, and the library's own choice.
#pragma once

#include "conformance/case.hpp"

namespace regard::conformance {

struct Target {
  std::string name;  // "backend", "backend:variant", or "auto"
  regard_device device{};
  // Where given, a slow back end runs only the cases for which this holds.
  std::function<bool(const Case&)> affords;

  std::string backend() const { return name == "auto" ? "" : name; }
  bool is_variant() const { return name.find(':') != std::string::npos; }
  // A back end's name covers its variants too, and "name:" is the back end alone.
  bool is_named_by(const std::string& text) const;
  // It runs another library's kernels.
  bool is_foreign() const { return name.starts_with("cudnn"); }
  // Whether docs/cudnn.md lists this wrong result as that library's, which then does not fail the check.
  bool has_known_fault(const Case& spec, const std::string& complaint) const;
  // Whether the documented contract forbids it to refuse this case.
  bool must_run(const Case& spec, bool deterministic) const;
};

std::vector<regard_backend_info> describe_backends();
std::vector<std::string> variants_of(const regard_backend_info& backend);

// No name selects everything. Throws where a back end that is named, or should run here, cannot.
std::vector<Target> find_targets(const std::vector<std::string>& names = {});

}  // namespace regard::conformance
