find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)
find_package(yaml-cpp REQUIRED)

moebius_layer(USES moebius::launch moebius::server moebius::bench moebius::check moebius::cuda_memory
              PRIVATE boost_headers CLI11::CLI11 nlohmann_json::nlohmann_json spdlog::spdlog yaml-cpp::yaml-cpp)
target_compile_options(moebius_cli PRIVATE -O1)  # nothing here is hot, and its libraries are slow to optimise

add_executable(moebius main.cpp)
target_link_libraries(moebius PRIVATE moebius::cli)
set_target_properties(moebius PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
