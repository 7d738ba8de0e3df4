moebius_test(moebius::hub)
