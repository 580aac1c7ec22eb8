# The headers of cuDNN 9 and of its C++ front end, as the target Cudnn::headers. The library itself is opened
# at run time. They may be beside CUDA's, in Python's packages, or under CudnnHeaders_ROOT.

find_package(CUDAToolkit QUIET)
find_package(Python QUIET COMPONENTS Interpreter)
set(python_paths)
if(Python_FOUND)
  # pip's build isolation takes site-packages off sys.path, and that is where PyTorch's cuDNN lies.
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE python_paths)
  list(APPEND python_paths "${Python_SITELIB}")
endif()

find_path(CUDNN_INCLUDE_DIR cudnn_graph.h
  HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS ${python_paths} PATH_SUFFIXES nvidia/cudnn/include)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${python_paths} PATH_SUFFIXES include)

set(frontend_version 0)
if(EXISTS "${CUDNN_FRONTEND_INCLUDE_DIR}/cudnn_frontend_version.h")
  file(STRINGS "${CUDNN_FRONTEND_INCLUDE_DIR}/cudnn_frontend_version.h" lines REGEX "define .*_M..OR_VERSION [0-9]")
  string(REGEX REPLACE ".*MAJOR_VERSION ([0-9]+).*MINOR_VERSION ([0-9]+).*" "\\1.\\2" frontend_version "${lines}")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CudnnHeaders
  REQUIRED_VARS CUDNN_INCLUDE_DIR CUDNN_FRONTEND_INCLUDE_DIR VERSION_VAR frontend_version)

if(CudnnHeaders_FOUND AND NOT TARGET Cudnn::headers)
  add_library(Cudnn::headers INTERFACE IMPORTED)
  target_include_directories(Cudnn::headers INTERFACE "${CUDNN_INCLUDE_DIR}" "${CUDNN_FRONTEND_INCLUDE_DIR}")
endif()
