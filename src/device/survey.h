// How fast each rank reaches its own memory and every other's, and whether what it stores there arrives.
#pragma once

#include <string>
#include <vector>

namespace moebius {

struct RankSpeed {
  int rank = 0;
  std::string place;  // such as "GPU 3", "a share of GPU 0" or "the CPU"
  double read_bytes_per_second = 0.0;
  double write_bytes_per_second = 0.0;
};

// One direction. The speeds are 0 unless it is reachable and has no fault.
struct PairSpeed {
  int from = 0;
  int to = 0;
  bool share_memory = false;  // they are on one card, or on the CPU, so the speeds are not those of a link
  bool reachable = true;      // by loads and stores; without that, ranks need the collective transport
  std::string fault;          // what went wrong with a pattern that the two exchanged, if anything
  double write_bytes_per_second = 0.0;
  double latency_seconds = 0.0;  // to store a few bytes and pass a barrier
};

// Of one process's ranks, each measured while the others are idle.
struct LinkSurvey {
  std::vector<RankSpeed> ranks;
  std::vector<PairSpeed> pairs;  // every ordered pair of two ranks
};

}  // namespace moebius
