// Which back end runs a call, and why the others do not.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "dispatch/table.hpp"
#include "semantics/score_function.hpp"

namespace regard {

struct Choice {
  std::string_view name;
  const Backend* backend = nullptr;
};

struct Verdict {
  regard_state state = REGARD_ABLE;
  const char* code = "";
  std::string reason;
};

// A validated call, for which it chooses a back end or explains each one's verdict.
class Candidacy {
 public:
  // Throws for a call that is not legal.
  explicit Candidacy(const Description& given);
  Candidacy(const Candidacy&) = delete;
  Candidacy& operator=(const Candidacy&) = delete;

  const Description& given() const { return given_; }
  const Call& call() const { return call_; }

  // Throws REGARD_UNSUPPORTED, with every reason, where none will run the call.
  Choice choose() const;
  Verdict explain(const NamedBackend& backend) const;

 private:
  void read_request();
  Verdict judge(const Call& call, const NamedBackend& backend) const;
  const char* why_passed_over(const NamedBackend& backend) const;
  const NamedBackend* first_willing() const;

  std::string backend_, score_function_;  // `given_` points into these copies of the caller's strings
  Description given_;
  std::vector<ScoreNode> score_nodes_;
  Call call_;
  std::string request_;  // "name" or "name:variant", from the call or from REGARD_BACKEND
  const NamedBackend* named_ = nullptr;
};

// What a back end can do on this machine, whatever the call.
struct Availability {
  regard_state state = REGARD_NOT_BUILT;
  regard_device device{};
  DeviceSupport support;
};

Availability availability_of(const NamedBackend& backend);

// The code of the refusal that a back end gets for lacking a feature.
const char* code_for(Feature feature);

// Returns null where the back end has no implementation for that type of device.
const Implementation* implementation_for(const NamedBackend& backend, regard_device_type type);

}  // namespace regard
