option(REGARD_HOPPER_TUNING "Build the candidate tilings, for bfloat16 alone, in place of the chosen ones" OFF)
mark_as_advanced(REGARD_HOPPER_TUNING)

function(regard_hopper_part name)
  regard_library_part(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(${name} PUBLIC regard_cuda_runtime)
  if(REGARD_HOPPER_TUNING)
    target_compile_definitions(${name} PRIVATE REGARD_HOPPER_TUNING)
  endif()
  if(REGARD_TESTS OR REGARD_HOPPER_TUNING)
    set_property(TARGET ${name} PROPERTY
      CUDA_COMPILER_LAUNCHER "${PROJECT_SOURCE_DIR}/tools/forbid-slow-kernels.sh" ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
endfunction()

regard_hopper_part(regard_hopper
  choice.cpp estimates.cpp hopper.cpp launch.cpp needs.cpp passes.cpp work_list.cpp)
regard_compile_as_one(regard_hopper)
regard_hopper_part(regard_hopper_helpers
  small/finish.cu small/work_list.cu "${PROJECT_SOURCE_DIR}/src/arch/cuda/sm90/tensor_map.cpp")
regard_hopper_part(regard_hopper_tangents tangents/launch.cu)
add_subdirectory(eight_bit)

# Some kernels of other back ends need the same instructions.
regard_hopper_part(regard_decode_latent ../decode/latent/launch.cu)

set(elements BFloat16)
if(NOT REGARD_HOPPER_TUNING)
  list(APPEND elements Float16)
endif()
foreach(element ${elements})
  foreach(object RANGE 3)
    set(part regard_hopper_${element}_${object})
    regard_hopper_part(${part} instances.cu)
    target_compile_definitions(${part} PRIVATE REGARD_ELEMENT=${element} REGARD_OBJECT=${object})
  endforeach()
endforeach()
