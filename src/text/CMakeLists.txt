find_package(nlohmann_json REQUIRED)
find_package(simdutf REQUIRED)
find_package(spdlog REQUIRED)

moebius_layer(USES moebius::base PRIVATE moebius_bridge nlohmann_json::nlohmann_json simdutf::simdutf spdlog::spdlog)
