#include "dispatch/append.hpp"

#include "dispatch/choose.hpp"
#include "dispatch/pending_error.hpp"
#include "semantics/validate.hpp"

namespace regard {

void run_append(const regard_append_call& given, void* stream) {
  const regard_device device = validate_device(given.device);
  const Append append = validate_append(given);
  if (device.type == REGARD_DEVICE_CPU) return append_on_host(append);

  throw_pending_error(device);
  const Execution execution{.stream = stream, .pending = &pending_fault(device)};
  std::string obstacle = "this build has no kernels for it";
  for (const NamedBackend& named : backend_table()) {
    const Implementation* implementation = implementation_for(named, device.type);
    if (implementation == nullptr || implementation->backend == nullptr) continue;
    const DeviceSupport& support = implementation->backend->support(device.index);
    if (!support.usable) obstacle = support.detail;
    if (support.usable && implementation->backend->append(append, device, execution)) return;
  }
  fail(REGARD_UNSUPPORTED, "nothing can append on ", device_type_names[device.type], ':', device.index, ": ",
       obstacle);
}

}  // namespace regard
