# Kernels written over an Arch (src/arch/kernel.hpp). One source serves every kind of device.

list(SORT REGARD_CUDA_ARCHITECTURES COMPARE NATURAL)
list(GET REGARD_CUDA_ARCHITECTURES 0 REGARD_OLDEST_CUDA_ARCHITECTURE)
if(REGARD_OLDEST_CUDA_ARCHITECTURE LESS 80)
  message(FATAL_ERROR "REGARD_CUDA_ARCHITECTURES is ${REGARD_CUDA_ARCHITECTURES}, but the oldest that works is 80")
endif()

# Compiles the sources for CUDA where `for_cuda` is on, and lists them in the global property
# REGARD_KERNEL_SOURCES for the other devices.
#   START_EARLY  from sm_90 on, a launch overlaps the end of the one before; see arch/cuda/entry.cuh
function(regard_kernels name for_cuda)
  cmake_parse_arguments(PARSE_ARGV 2 arg "START_EARLY" "" "")
  list(TRANSFORM arg_UNPARSED_ARGUMENTS PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/" OUTPUT_VARIABLE sources)
  set_property(GLOBAL APPEND PROPERTY REGARD_KERNEL_SOURCES ${sources})
  if(NOT for_cuda)
    return()
  endif()

  # Compiled to PTX once, which is then assembled for each architecture. An early start needs sm_90's PTX.
  set(oldest ${REGARD_OLDEST_CUDA_ARCHITECTURE})
  regard_library_part(${name} ${sources})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(${name} PRIVATE "--generate-code=arch=compute_${oldest},code=compute_${oldest}")
  foreach(machine IN LISTS REGARD_CUDA_ARCHITECTURES)
    set(ptx ${oldest})
    if(arg_START_EARLY AND machine GREATER_EQUAL 90)
      set(ptx 90)
    endif()
    target_compile_options(${name} PRIVATE "--generate-code=arch=compute_${ptx},code=sm_${machine}")
  endforeach()
  target_link_libraries(${name} PUBLIC regard_cuda_runtime)
endfunction()

# Embeds the headers that NVRTC needs, as cuda::embedded_headers(): regard.h, src/arch/*.hpp, and all under the
# given folders of src.
function(regard_embed_headers target)
  set(src "${PROJECT_SOURCE_DIR}/src")
  file(GLOB paths CONFIGURE_DEPENDS "${src}/arch/*.hpp" "${PROJECT_SOURCE_DIR}/include/regard/regard.h")
  foreach(folder IN LISTS ARGN)
    file(GLOB_RECURSE found CONFIGURE_DEPENDS "${src}/${folder}/*.hpp" "${src}/${folder}/*.cuh" "${src}/${folder}/*.inc")
    list(APPEND paths ${found})
  endforeach()
  foreach(path IN LISTS paths)
    cmake_path(RELATIVE_PATH path BASE_DIRECTORY "${PROJECT_SOURCE_DIR}" OUTPUT_VARIABLE name)
    string(MAKE_C_IDENTIFIER "regard_${name}" symbol)
    string(REGEX MATCH "/(.*)" name "${name}")
    string(APPEND each_header " X(${symbol}, \"${CMAKE_MATCH_1}\", \"${path}\")")
  endforeach()
  set(source "${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cpp")
  configure_file("${src}/arch/cuda/compiler/headers.cpp.in" "${source}" @ONLY)
  set_source_files_properties("${source}" PROPERTIES OBJECT_DEPENDS "${paths}")
  target_sources(${target} PRIVATE "${source}")
endfunction()
