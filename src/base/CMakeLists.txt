find_package(nlohmann_json REQUIRED)
moebius_layer(USES Threads::Threads PRIVATE nlohmann_json::nlohmann_json)
