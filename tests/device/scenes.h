// Each exchange of a step as a scene, so that scenes can be played back to back in any order that a step allows.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "device/blocks.h"

namespace moebius {

class Scene {
 public:
  virtual ~Scene() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  // Writes new inputs and poisons the outputs, while no rank has work queued.
  virtual void prepare(std::uint64_t seed) = 0;
  // On the rank's thread.
  virtual void queue(int rank) = 0;
  // After being queued `times` times.
  virtual void verify(int times) = 0;
};

using Scenes = std::vector<std::shared_ptr<Scene>>;

// Plays all scenes and a barrier several times over with no wait in between, while ranks are delayed at random.
// Then does so again with other data, and from a graph where the back end has graphs.
void play(Rig& rig, const Scenes& scenes);

// Expert e on rank e % ranks.
class SpreadExperts {
 public:
  explicit SpreadExperts(Rig& rig);

  TestExperts& model() { return model_; }
  [[nodiscard]] ExpertWeights on(int rank) const;

 private:
  TestExperts model_;
  int count_;
  Buffer<Bf16> arrays_;
};

std::shared_ptr<Scene> embed_scene(Rig& rig, const RowCounts& rows);
std::shared_ptr<Scene> reduce_scene(Rig& rig, int rows, int terms_per_row);
// Dispatch, experts and combine.
std::shared_ptr<Scene> round_trip_scene(Rig& rig, SpreadExperts& experts, const RowCounts& rows, Traffic routing);
// These two end a step. The second scatters logits, samples them and shares the tokens.
std::shared_ptr<Scene> gather_scene(Rig& rig, const RowCounts& rows);
std::shared_ptr<Scene> tokens_scene(Rig& rig, int rows);

std::string describe_rows(const Rig& rig, const RowCounts& rows);

}  // namespace moebius
