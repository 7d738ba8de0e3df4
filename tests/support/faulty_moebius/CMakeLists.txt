add_executable(faulty_moebius main.cpp)
set_target_properties(faulty_moebius PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
target_include_directories(faulty_moebius PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(faulty_moebius PRIVATE moebius::cli)
