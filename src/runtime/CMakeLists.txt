find_package(spdlog REQUIRED)
moebius_layer(USES moebius::layout moebius::device moebius::network PRIVATE boost_headers spdlog::spdlog)
