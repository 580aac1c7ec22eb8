# What to build. A switch is ON, OFF, or AUTO: on where its toolchain is found.

set(REGARD_CPU AUTO CACHE STRING "The cpu back end: ON, OFF or AUTO")
set(REGARD_TILE_CUDA AUTO CACHE STRING "The tile back end for NVIDIA GPUs: ON, OFF or AUTO")
set(REGARD_TILE_HIP AUTO CACHE STRING "The tile back end for AMD GPUs: ON, OFF or AUTO, which needs ROCm")
set(REGARD_HOPPER AUTO CACHE STRING "The hopper back end: ON, OFF or AUTO")
set(REGARD_CUDNN OFF CACHE STRING "The cudnn back end: ON, OFF or AUTO")

option(REGARD_BUNDLE_OPENMP "Put GCC's OpenMP library in the Python package, for machines that lack it" OFF)
option(REGARD_TESTS "Build the tests, which need GoogleTest" OFF)
option(REGARD_HIP_TESTS "Among them, those of the AMD side, which need clang and HIP's runtime but no GPU" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

# Sets REGARD_WITH_<name> from the switch REGARD_<name> and whether its toolchain was found.
function(regard_resolve_switch name found remedy)
  if(REGARD_${name} AND NOT REGARD_${name} STREQUAL "AUTO" AND NOT found)
    message(FATAL_ERROR "REGARD_${name} is on, but its toolchain is missing: ${remedy}")
  endif()
  if(REGARD_${name} AND found)
    message(STATUS "REGARD_${name}: on")
    set(REGARD_WITH_${name} ON PARENT_SCOPE)
  else()
    if(REGARD_${name})
      message(STATUS "REGARD_${name}: off; to build it, ${remedy}")
    endif()
    set(REGARD_WITH_${name} OFF PARENT_SCOPE)
  endif()
endfunction()

find_package(OpenMP COMPONENTS CXX)  # the reference uses it too, where it is there
regard_resolve_switch(CPU "${OpenMP_CXX_FOUND}" "install a C++ compiler with OpenMP")

if(REGARD_TILE_CUDA OR REGARD_HOPPER OR REGARD_CUDNN)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  # An old toolkit on PATH must not break a build that did not ask for it.
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_banner)
  if(nvcc_banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.8)
    set(cuda_found ON)
  endif()
endif()
if(cuda_found)
  enable_language(CUDA)
endif()

# A build on a machine with GPUs is for those alone. With no GPU, CMake's variable holds a message, which the
# pattern does not match.
string(REGEX MATCHALL "([89][0-9]|[1-9][0-9][0-9])" default_architectures "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
if(NOT default_architectures)
  set(default_architectures 80 90)
endif()
set(REGARD_CUDA_ARCHITECTURES "${default_architectures}" CACHE STRING
    "NVIDIA architectures that get machine code. Later ones run the oldest one's PTX")
if(REGARD_HOPPER STREQUAL "AUTO" AND NOT 90 IN_LIST REGARD_CUDA_ARCHITECTURES)
  set(REGARD_HOPPER OFF)
endif()

set(cuda_remedy "install the CUDA toolkit, 12.8 or later, and put nvcc on PATH")
regard_resolve_switch(TILE_CUDA "${cuda_found}" "${cuda_remedy}")
regard_resolve_switch(HOPPER "${cuda_found}" "${cuda_remedy}")

if(REGARD_CUDNN AND cuda_found)
  find_package(CudnnHeaders 1.18 EXACT)  # later front ends link against NVRTC
endif()
regard_resolve_switch(CUDNN "${CudnnHeaders_FOUND}"
  "install the CUDA toolkit, cuDNN 9's headers, and its front end (pip install nvidia-cudnn-frontend==1.18.0)")

if(REGARD_WITH_TILE_CUDA OR REGARD_WITH_HOPPER OR REGARD_WITH_CUDNN)
  set(REGARD_WITH_CUDA ON)
  find_package(CUDAToolkit REQUIRED)
endif()
