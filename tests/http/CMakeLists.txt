find_package(OpenSSL REQUIRED)
moebius_test(moebius::http OpenSSL::SSL)
