if(MOEBIUS_CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_library(stub_nccl MODULE stub/nccl.cpp)
  target_include_directories(stub_nccl PRIVATE "${PROJECT_SOURCE_DIR}/tests")
  # Beside the test, which finds it there wherever the two are copied.
  set_target_properties(stub_nccl PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
  moebius_test(moebius::cuda CUDA::cudart_static)
  add_dependencies(test_cuda stub_nccl)
endif()
