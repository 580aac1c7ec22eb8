set(REGARD_HOPPER_CANDIDATES "" CACHE FILEPATH "A table of tilings to build in place of tilings.inc, for tuning")
mark_as_advanced(REGARD_HOPPER_CANDIDATES)

function(regard_hopper_part name)
  regard_library_part(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(${name} PUBLIC regard_cuda_runtime)
  if(REGARD_HOPPER_CANDIDATES)
    target_compile_definitions(${name} PRIVATE "REGARD_HOPPER_CANDIDATES=\"${REGARD_HOPPER_CANDIDATES}\"")
  endif()
endfunction()

regard_hopper_part(regard_hopper
  choice.cpp hopper.cpp launch.cpp passes.cpp
  small/delta.cu small/finish.cu small/masks.cu small/ranking.cu
  "${PROJECT_SOURCE_DIR}/src/arch/cuda/sm90/tensor_map.cpp")

foreach(element BFloat16 Float16)
  foreach(share RANGE 3)
    set(part regard_hopper_${element}_${share})
    regard_hopper_part(${part} instances.cu)
    target_compile_definitions(${part} PRIVATE REGARD_ELEMENT=${element} REGARD_SHARE=${share})
  endforeach()
endforeach()
