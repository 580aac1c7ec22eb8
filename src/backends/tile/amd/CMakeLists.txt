regard_component(regard_tile_hip backend.cpp ../../gpu/hip_platform.cpp)

# The kernels whose shapes suit every GPU, and those of instances.hpp.
get_property(sources GLOBAL PROPERTY REGARD_KERNEL_SOURCES)
list(FILTER sources INCLUDE REGEX "/backends/(gpu/.*|decode/(attend|small).*|tile/kernels/(interpreted|small)\\.cu)$")
foreach(name float32 narrow_bfloat16 narrow_float16 tangents wide)
  list(APPEND sources "${CMAKE_CURRENT_SOURCE_DIR}/${name}.hip")
endforeach()
set_property(GLOBAL PROPERTY REGARD_HIP_KERNEL_SOURCES ${sources})

if(REGARD_WITH_TILE_HIP)
  regard_hip_kernels(regard_hip_kernels ${REGARD_HIP_ARCHITECTURES})
  set_property(GLOBAL APPEND PROPERTY REGARD_LIBRARY_PARTS
    regard_tile_hip regard_hip_kernels regard_hip_launcher regard_hip_runtime)
endif()
