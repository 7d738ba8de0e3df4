find_package(nlohmann_json REQUIRED)
find_package(simdutf REQUIRED)
find_package(spdlog REQUIRED)

moebius_layer(USES moebius::engine moebius::text nlohmann_json::nlohmann_json PRIVATE simdutf::simdutf spdlog::spdlog)
