// Reading device memory from the host. It waits, so it is only for checks that a user asks for.
#pragma once

#include <cstddef>

namespace regard::cuda {

bool is_capturing(int device_index, void* stream);

// Copies once the stream's earlier work is done, and returns once the copy is.
void copy_to_host(int device_index, void* stream, const void* source, void* host, size_t bytes);

}  // namespace regard::cuda
