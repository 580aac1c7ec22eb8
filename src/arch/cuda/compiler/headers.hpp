// The headers that a source may include when it is compiled at run time. cmake/Kernels.cmake embeds them.
#pragma once

#include <span>

namespace regard::cuda {

struct Header {
  const char* name;  // as it is included
  const char* text;
};

std::span<const Header> embedded_headers();

}  // namespace regard::cuda
