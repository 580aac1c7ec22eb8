#pragma once

#include "regard/regard.h"

namespace regard {

// Validates an append, and runs it on the host or by the first back end that has a kernel for its GPU.
void run_append(const regard_append_call& given, void* stream);

}  // namespace regard
