// Where the ranks are: which of them share a process, and which share a node.
#pragma once

#include "base/numbers.h"

namespace moebius {

// Every process holds the same number of consecutive ranks, and so does every node. A node has whole processes.
struct Topology {
  int ranks = 1;
  int node_ranks = ranks;          // bytes between these do not cross the network
  int process_ranks = node_ranks;  // these are threads of one process

  [[nodiscard]] constexpr int nodes() const { return ranks / node_ranks; }
  [[nodiscard]] constexpr int node_of(int rank) const { return rank / node_ranks; }
  [[nodiscard]] constexpr Range ranks_of_node(int node) const { return {node * node_ranks, node_ranks}; }

  [[nodiscard]] constexpr int processes() const { return ranks / process_ranks; }
  [[nodiscard]] constexpr int process_of(int rank) const { return rank / process_ranks; }
  [[nodiscard]] constexpr Range ranks_of_process(int process) const { return {process * process_ranks, process_ranks}; }

  bool operator==(const Topology&) const = default;
};

}  // namespace moebius
