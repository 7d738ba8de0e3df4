find_package(spdlog REQUIRED)

moebius_layer(USES moebius::base PRIVATE moebius::model moebius_bridge spdlog::spdlog)
