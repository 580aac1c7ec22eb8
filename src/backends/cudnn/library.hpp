// cuDNN is opened at run time, so that the library loads where it is not installed.
#pragma once

#include <string>

namespace regard::cudnn {

struct Library {
  void* handle = nullptr;  // null where it is missing or too old
  std::string detail;      // its version, or why there is no handle
};

// Opened on first use. One that the process has already loaded, such as PyTorch's, is the one it gets.
const Library& library();

}  // namespace regard::cudnn
