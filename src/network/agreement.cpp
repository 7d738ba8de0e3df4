#include "network/agreement.h"

#include <format>
#include <optional>
#include <stdexcept>

#include "base/error.h"

namespace moebius {
namespace {

std::string value_in(const Facts& facts, const std::string& name) {
  const auto found = std::ranges::find(facts, name, &Facts::value_type::first);
  return found == facts.end() ? "none" : found->second;
}

std::optional<std::string> first_difference(const Facts& first, const Facts& second) {
  for (const Facts* facts : {&first, &second}) {
    for (const auto& [name, value] : *facts) {
      if (value_in(first, name) != value_in(second, name)) {
        return name;
      }
    }
  }
  return std::nullopt;
}

}  // namespace

void append_facts(Message& message, const Facts& facts) {
  for (const auto& [name, value] : facts) {
    append_value(message, name);
    append_value(message, value);
  }
}

Facts read_facts(MessageReader& reader) {
  Facts facts;
  while (!reader.at_end()) {
    auto& [name, value] = facts.emplace_back();
    reader.read_into(name, value);
  }
  return facts;
}

void require_same(const Witness& first, const Witness& second, const std::string& remedy) {
  if (const auto name = first_difference(first.facts, second.facts)) {
    throw Error(std::format("the processes disagree on {}: {} has {}, and {} has {}; {}", *name, first.name,
                            value_in(first.facts, *name), second.name, value_in(second.facts, *name), remedy));
  }
}

void agree(Network& network, const Facts& facts, const std::string& remedy) {
  Message own;
  append_facts(own, facts);
  const std::vector<Message> all = network.gather(own);
  const auto witness = [&](int process) {
    MessageReader reader(all[process]);
    return Witness{network.name_of(process), read_facts(reader)};
  };
  const Witness leader = witness(0);
  for (int process = 1; process < network.size(); ++process) {
    require_same(leader, witness(process), remedy);
  }
}

void all_or_none(Network* network, const std::function<void()>& work) {
  if (network == nullptr) {
    work();
    return;
  }
  std::string failure;
  try {
    work();
  } catch (const std::runtime_error& error) {
    failure = network->name_of(network->index()) + ": " + error.what();
  }
  for (const std::string& theirs : gather_values(*network, failure)) {
    if (!theirs.empty()) {
      throw Error(theirs);
    }
  }
}

}  // namespace moebius
