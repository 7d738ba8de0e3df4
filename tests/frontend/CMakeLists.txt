moebius_test(moebius::frontend)
