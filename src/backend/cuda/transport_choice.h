// Chooses how the cards of one process exchange, from a table of their links. It calls no CUDA.
#pragma once

#include <span>
#include <string>

#include "device/backend.h"

namespace moebius::cuda {

// From one card to another's memory.
struct PeerLink {
  int card = 0;
  int peer = 0;
  bool reachable = false;  // as the driver says
  bool atomic = false;     // system-scope operations are atomic over it, as over NVLink and seldom over PCIe
  std::string fault;       // what went wrong with a pattern sent over it, if anything
};

struct TransportChoice {
  bool collective = false;
  std::string why;           // for the log, if the user did not ask for it
  bool shuns_peers = false;  // NCCL would trust a faulty link too, and must go through host memory
  bool could_be_direct = false;
};

// `links` has every ordered pair of two cards. Throws an Error with the remedy if they cannot do what is asked.
TransportChoice choose_transport(Transport asked, int cards, std::span<const PeerLink> links);

// Adds to the `error` of loading NCCL why it is needed, if the user did not ask for it, and any way to do without.
std::string explain_missing_nccl(const TransportChoice& choice, const std::string& error);

}  // namespace moebius::cuda
