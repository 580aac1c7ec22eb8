#include "dispatch/choose.hpp"

#include <algorithm>

#include "base/environment.hpp"

namespace regard {
namespace {

// Devices searched for one that a back end can use.
constexpr int devices_searched = 16;

const Implementation* implementation_for(const NamedBackend& backend, regard_device_type type) {
  const auto found = std::ranges::find(backend.implementations, type, &Implementation::device_type);
  return found != backend.implementations.end() ? &*found : nullptr;
}

std::string how_to_build(std::span<const Implementation> implementations) {
  return "it is not built; its switch is " + joined(implementations, " or ", &Implementation::build_switch);
}

Verdict judge_other_device(const Call& call, const NamedBackend& backend) {
  const Availability availability = availability_of(backend);
  if (availability.state != REGARD_ABLE) return {availability.state, "", availability.support.detail};
  return {REGARD_REFUSED, "device",
          sentence("it runs on ", device_type_name(availability.device.type), ", but the tensors are on ",
                   device_type_name(call.device.type))};
}

// Whether a back end can run a call, whether or not it is wanted.
Verdict judge(const Call& call, const NamedBackend& backend) {
  const Implementation* implementation = implementation_for(backend, call.device.type);
  if (implementation == nullptr) return judge_other_device(call, backend);
  if (implementation->backend == nullptr) return {REGARD_NOT_BUILT, "", how_to_build({implementation, 1})};

  const DeviceSupport& support = implementation->backend->support(call.device.index);
  if (!support.usable) return {REGARD_NO_DEVICE, "", support.detail};
  if (!call.variant.empty() && std::ranges::find(support.variants, call.variant) == support.variants.end()) {
    return {
        REGARD_REFUSED, "variant",
        sentence("it has no variant '", call.variant, "' here, only [", joined(support.variants, ", "), "]")};
  }
  if (auto refusal = implementation->backend->check(call)) {
    return {REGARD_REFUSED, refusal->code, std::move(refusal->reason)};
  }
  return {};
}

// Why a back end that is able to run a call may not, or null.
const char* why_passed_over(const Call& call, const Request& request, const NamedBackend& backend) {
  if (request.named != nullptr) return request.named == &backend ? nullptr : "another back end is named";
  if (backend.only_when_named) return "it runs only when named";
  const Backend* built = implementation_for(backend, call.device.type)->backend;
  if (built->support(call.device.index).experimental && !environment_flag("REGARD_EXPERIMENTAL")) {
    return "it is experimental here, and runs only when named or with REGARD_EXPERIMENTAL=1";
  }
  return nullptr;
}

// Whether it is worth asking. This keeps a call on the CPU from waking a GPU's driver.
bool is_candidate(const Call& call, const Request& request, const NamedBackend& backend) {
  const Implementation* implementation = implementation_for(backend, call.device.type);
  if (implementation == nullptr || implementation->backend == nullptr) return false;
  return why_passed_over(call, request, backend) == nullptr;
}

const NamedBackend* first_willing(const Call& call, const Request& request) {
  for (const NamedBackend& backend : backend_table()) {
    if (is_candidate(call, request, backend) && judge(call, backend).state == REGARD_ABLE) return &backend;
  }
  return nullptr;
}

[[noreturn]] void fail_with_reasons(const Call& call, const Request& request) {
  if (request.named != nullptr) {
    fail(REGARD_UNSUPPORTED, "the back end ", request.named->name,
         " cannot run this call: ", judge(call, *request.named).reason);
  }
  std::string reasons;
  for (const NamedBackend& backend : backend_table()) {
    if (implementation_for(backend, call.device.type) == nullptr) continue;
    reasons += sentence("\n  ", backend.name, ": ", explain(call, request, backend).reason);
  }
  fail(REGARD_UNSUPPORTED, "no back end will run this call on ", device_type_name(call.device.type), reasons);
}

}  // namespace

const char* device_type_name(regard_device_type type) {
  constexpr const char* names[] = {"cpu", "cuda", "hip"};
  return names[type];
}

Request parse_request(const char* text) {
  const bool given = text != nullptr && *text != '\0';
  const std::string_view request = given ? text : environment_text("REGARD_BACKEND");
  if (request.empty()) return {};

  const size_t colon = request.find(':');
  const std::span<const NamedBackend> table = backend_table();
  const auto found = std::ranges::find(table, request.substr(0, colon), &NamedBackend::name);
  if (found == table.end()) {
    fail(REGARD_INVALID_VALUE, given ? "backend" : "REGARD_BACKEND", " is '", request,
         "', but must be one of ", joined(table, ", ", &NamedBackend::name));
  }
  return {&*found, colon == std::string_view::npos ? "" : request.substr(colon + 1)};
}

Choice choose(const Call& call, const Request& request) {
  const NamedBackend* chosen = first_willing(call, request);
  if (chosen == nullptr) fail_with_reasons(call, request);
  return {chosen->name, implementation_for(*chosen, call.device.type)->backend};
}

Verdict explain(const Call& call, const Request& request, const NamedBackend& backend) {
  const NamedBackend* chosen = first_willing(call, request);
  if (chosen == &backend) return {.state = REGARD_CHOSEN};

  Call own = call;
  if (request.named != &backend) own.variant = {};
  Verdict verdict = judge(own, backend);
  if (verdict.state != REGARD_ABLE) return verdict;
  const char* reason = why_passed_over(own, request, backend);
  return {.reason = reason != nullptr ? reason : sentence(chosen->name, " ranks higher")};
}

Availability availability_of(const NamedBackend& backend) {
  Availability availability{.support = {.detail = how_to_build(backend.implementations)}};
  for (const Implementation& implementation : backend.implementations) {
    if (implementation.backend == nullptr) continue;
    const int devices = implementation.device_type == REGARD_DEVICE_CPU ? 1 : devices_searched;
    for (int index = 0; index < devices; ++index) {
      const DeviceSupport& support = implementation.backend->support(index);
      if (support.usable) return {REGARD_ABLE, {implementation.device_type, index}, support};
    }
    if (availability.state == REGARD_NOT_BUILT) {
      availability = {REGARD_NO_DEVICE, {implementation.device_type, 0}, implementation.backend->support(0)};
    }
  }
  return availability;
}

}  // namespace regard
