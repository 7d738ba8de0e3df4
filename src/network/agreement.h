// What all processes do together, in the same order. Each throws the same Error on all of them, or on none.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "network/network.h"

namespace moebius {

// Names, as in "the processes disagree on ...", and values.
using Facts = std::vector<std::pair<std::string, std::string>>;

// They must come last in a message.
void append_facts(Message& message, const Facts& facts);
Facts read_facts(MessageReader& reader);

struct Witness {
  std::string name;
  Facts facts;
};

// Both throw an Error that names the first fact that two processes disagree on, and ends with the remedy.
void require_same(const Witness& first, const Witness& second, const std::string& remedy);
void agree(Network& network, const Facts& facts, const std::string& remedy);

// Runs `work` and waits for all to have run theirs. Without a network, it only runs it.
void all_or_none(Network* network, const std::function<void()>& work);

// [process]
template <typename T>
std::vector<T> gather_values(Network& network, const T& own) {
  std::vector<T> values;
  for (Message& message : network.gather(make_message(own))) {
    values.push_back(MessageReader(std::move(message)).read<T>());
  }
  return values;
}

template <typename T>
T least_of_all(Network& network, const T& own) {
  return std::ranges::min(gather_values(network, own));
}

}  // namespace moebius
