# Each folder of src/ is an object library with the same settings.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# nvcc's tools chase pointers through a large heap. On huge pages they take about a tenth less time.
list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER env GLIBC_TUNABLES=glibc.malloc.hugetlb=1)

add_library(regard_settings INTERFACE)
target_include_directories(regard_settings INTERFACE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_compile_options(regard_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

function(regard_component name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC regard_settings)
endfunction()

# Makes a component part of libregard.
function(regard_library_part name)
  regard_component(${name} ${ARGN})
  set_property(GLOBAL APPEND PROPERTY REGARD_LIBRARY_PARTS ${name})
endfunction()

# Makes these targets unity builds. Small sources spend most of their compile time on the standard headers.
function(regard_compile_as_one)
  set_target_properties(${ARGN} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# Gives a target every part, and a table of the back ends. Call it once all parts are defined.
#   PARTS  more components      WITH  more switches to turn on in its table
function(regard_link_parts name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "PARTS;WITH")
  get_property(parts GLOBAL PROPERTY REGARD_LIBRARY_PARTS)
  target_sources(${name} PRIVATE "${PROJECT_SOURCE_DIR}/src/dispatch/table.cpp")
  target_link_libraries(${name} PRIVATE ${parts} ${arg_PARTS})
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  foreach(switch CPU CUDA CUDNN HOPPER TILE_CUDA TILE_HIP EMULATOR)
    if(switch IN_LIST arg_WITH)
      set(REGARD_WITH_${switch} ON)
    endif()
    target_compile_definitions(${name} PRIVATE "REGARD_WITH_${switch}=$<BOOL:${REGARD_WITH_${switch}}>")
  endforeach()
endfunction()

# A shared library of those parts, which exports the C ABI alone.
function(regard_add_library name)
  set(exports "${PROJECT_SOURCE_DIR}/src/capi/exports.map")
  add_library(${name} SHARED)
  regard_link_parts(${name} ${ARGN})
  target_include_directories(${name} PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
  target_link_options(${name} PRIVATE "LINKER:--version-script=${exports}")
  set_target_properties(${name} PROPERTIES LINK_DEPENDS "${exports}")
endfunction()
