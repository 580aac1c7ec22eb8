// NVIDIA's run-time compiler. It is opened on first use, so the library loads without it.
#pragma once

#include <string>
#include <string_view>

namespace regard::cuda {

// Whether NVRTC is there, and makes machine code for the architecture: 90 for sm_90.
bool can_compile(int architecture);

// The rest is for an architecture that it can. This tells apart all but the source that decides the code.
std::string describe_compiler(int architecture);

// Returns a cubin. The source may include `embedded_headers`.
std::string compile(std::string_view source, int architecture);

}  // namespace regard::cuda
