// Asking the library about a call, which needs no data.
#pragma once

#include "conformance/arguments.hpp"
#include "regard/regard.hpp"

namespace regard::conformance {

// In a case with tangents, `backward` stands for the second pass.
enum class Pass : uint8_t { forward, backward, tangent, tangent_with_outputs };

// One way to run a case.
struct Setting {
  std::string backend;  // empty leaves the choice to the library
  bool deterministic = false;
  int threads = 0;
};

// What the library says it would do with a pass.
struct Plan {
  regard_status status = REGARD_OK;
  std::string message;  // unless the status is REGARD_OK
  std::string refusal;  // its code, with REGARD_UNSUPPORTED
  std::string backend, kernel, copies;
  size_t workspace_bytes = 0;

  bool runs() const { return status == REGARD_OK; }
  bool operator==(const Plan&) const = default;
};

// The result points into `setting`.
Arguments with_setting(Arguments arguments, const Setting& setting);

// The outputs to give this pass. A plain tangent gets none.
regard_outputs outputs_of(const Arguments& arguments, Pass pass);

// Plans forward mode or the second pass, which only a plan can run. For other passes it returns nothing.
// Throws the library's error.
std::optional<PlanHandle> plan_with_tangents(const Arguments& arguments, Pass pass);

Plan plan_for(const Arguments& arguments, Pass pass, const Setting& setting);

// Every back end's verdict. Throws for a call that is not legal.
std::vector<regard_verdict> verdicts_on(const Arguments& arguments, Pass pass, const Setting& setting);

}  // namespace regard::conformance
