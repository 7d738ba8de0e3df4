moebius_test(moebius::http)
