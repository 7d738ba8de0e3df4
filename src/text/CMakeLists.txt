find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)

add_subdirectory(bridge)
moebius_layer(USES moebius::model PRIVATE moebius_bridge nlohmann_json::nlohmann_json spdlog::spdlog)
