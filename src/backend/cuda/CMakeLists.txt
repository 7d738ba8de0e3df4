find_package(CUDAToolkit 13.0 REQUIRED)
# Hopper gets its own instructions, Ampere and Ada the portable kernels, and later cards those same kernels from PTX.
set(MOEBIUS_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "GPU architectures to build for")

function(moebius_kernels target)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${MOEBIUS_CUDA_ARCHITECTURES}" CUDA_STANDARD 20
                                             CUDA_RUNTIME_LIBRARY None)
  # ccache preprocesses for one architecture, and so would miss changes to code that only another one gets.
  set_target_properties(${target} PROPERTIES CUDA_COMPILER_LAUNCHER "")
  set(options --expt-relaxed-constexpr -Xcompiler=-Wno-narrowing -diag-suppress=2361 -Xptxas=-warn-spills)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
endfunction()

moebius_layer(USES moebius::cuda_memory moebius::collective PRIVATE CUDA::cudart_static)
moebius_kernels(moebius_cuda)
