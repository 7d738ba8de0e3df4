find_package(CUDAToolkit 13.0 REQUIRED)
find_path(CUTE_HEADERS cute/arch/mma_sm90.hpp REQUIRED)
# Hopper gets its own instructions, and all others the portable kernels. A card that is not listed compiles those from
# Ampere's PTX at each start, and they do not overlap there. scripts/lib/build.sh lists the cards that a build is for.
set(MOEBIUS_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "GPU architectures to build for")
option(MOEBIUS_KERNEL_REPORT "Print each kernel's registers and memory, and all of ptxas's notes" OFF)

function(moebius_kernels target)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${MOEBIUS_CUDA_ARCHITECTURES}" CUDA_STANDARD 20
                                             CUDA_RUNTIME_LIBRARY None)
  set(options --expt-relaxed-constexpr -Xcompiler=-Wno-narrowing -diag-suppress=2361)
  set(output quiet)
  if(MOEBIUS_KERNEL_REPORT)
    set(output verbose)
    list(APPEND options -Xptxas=-v)
  endif()
  set_property(TARGET ${target} PROPERTY CUDA_COMPILER_LAUNCHER
               "${PROJECT_SOURCE_DIR}/scripts/lib/run_nvcc" ${output} ${CMAKE_CXX_COMPILER_LAUNCHER})
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
endfunction()

moebius_layer(USES moebius::cuda_memory moebius::collective PRIVATE CUDA::cudart_static)
target_include_directories(moebius_cuda SYSTEM PRIVATE "${CUTE_HEADERS}")
moebius_kernels(moebius_cuda)
