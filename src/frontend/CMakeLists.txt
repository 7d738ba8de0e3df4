find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)

moebius_layer(USES moebius::engine moebius::text PRIVATE boost_headers nlohmann_json::nlohmann_json spdlog::spdlog)
