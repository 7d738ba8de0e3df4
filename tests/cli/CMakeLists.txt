find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
moebius_test(moebius::cli CLI11::CLI11 nlohmann_json::nlohmann_json)
