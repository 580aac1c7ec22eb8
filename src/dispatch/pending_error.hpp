// A GPU reports a bad index value by a store to the host's memory, where a later call finds it with no wait.
#pragma once

#include "semantics/index_faults.hpp"

namespace regard {

// Where this device reports. It is never freed, since a captured graph keeps its address.
IndexFault& pending_fault(regard_device device);

// Throws if the device has reported a fault since the last one was thrown.
void throw_pending_error(regard_device device);

}  // namespace regard
