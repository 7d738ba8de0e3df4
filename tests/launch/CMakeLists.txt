moebius_test(moebius::launch)
