find_package(CLI11 REQUIRED)
moebius_test(moebius::cli CLI11::CLI11)
