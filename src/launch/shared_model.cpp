#include "launch/shared_model.h"

#include "model/architecture.h"
#include "model/quantized/names.h"
#include "network/agreement.h"

namespace moebius {

// In turns, so that processes which share a cache download nothing twice: the leader, each other machine's first
// process, and the rest.
std::filesystem::path fetch_model_together(Network& network, LaunchOptions& launch, const MemoryLimits& limits) {
  const int own_turn = network.leads() ? 0 : network.neighbours().front() == network.index() ? 1 : 2;
  std::filesystem::path folder;
  ModelSpec model;
  for (int turn = 0; turn <= 2; ++turn) {
    all_or_none(&network, [&] {
      if (turn == own_turn) {
        folder = fetch_model(launch, limits);
        model = read_model_spec(folder, launch.model_options());
      }
    });
  }
  Facts facts = architecture_of(model);
  facts.emplace_back("max_position_embeddings", std::to_string(model.max_positions));
  facts.emplace_back("the weights' formats", describe_formats(model));
  facts.emplace_back("the digest of each tensor's format", digest_formats(model));
  agree(network, facts, "give all of them the same model");
  if (!network.leads()) {
    launch.engine.runtime.progress = {};
  }
  return folder;
}

}  // namespace moebius
