// cuDNN is opened at run time, so that the library loads where it is not installed.
#pragma once

#include <string>

namespace regard::cudnn {

struct Library {
  void* handle = nullptr;  // null where it is missing or too old
  std::string detail;      // its version, or why there is no handle
};

// Opens cuDNN on first use. If the process has already loaded a copy, such as PyTorch's, that copy is used.
const Library& library();

}  // namespace regard::cudnn
