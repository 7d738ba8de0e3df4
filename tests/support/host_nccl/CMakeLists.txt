add_library(host_nccl MODULE host_nccl.cpp)
set_target_properties(host_nccl PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
