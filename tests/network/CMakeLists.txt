moebius_test(moebius::network)
