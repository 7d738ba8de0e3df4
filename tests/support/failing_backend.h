// Wraps a back end so that a test can make its last rank fail, stand still or give wrong results.
#pragma once

#include <atomic>
#include <cmath>
#include <memory>
#include <utility>

#include "base/error.h"
#include "device/backend.h"

namespace moebius {

enum class Fault : int {
  kNone,
  kBroken,
  kStuck,      // until the fault changes, and that is notified
  kNeverIdle,  // takes work, but a wait for all of it is stuck
  kStuckInCapture,
  kStuckInSteps,
  kFlipsABit,  // of one logprob, once
  kSkews,      // every logprob
};

class FailingDevice final : public Device {
 public:
  FailingDevice(Device& inner, const std::atomic<Fault>& fault) : inner_(inner), fault_(fault) {}

  // Every step, and every switch that moves KV, uploads its plan.
  void upload(void* target, const void* host, std::size_t bytes) override {
    fault_.wait(Fault::kStuck);
    if (fault_ == Fault::kBroken) {
      throw Error("the card fell off the bus");
    }
    inner_.upload(target, host, bytes);
  }

  std::span<std::byte> arena() override { return inner_.arena(); }
  void bind_thread() override { inner_.bind_thread(); }
  Ops& ops() override { return inner_.ops(); }
  Intake& intake() override { return inner_.intake(); }
  Exchange& exchange() override { return inner_.exchange(); }
  void download(void* host, const void* source, std::size_t bytes) override {
    fault_.wait(Fault::kStuckInSteps);
    inner_.download(host, source, bytes);
    // On the CPU a step's results are there by now: a counter, and then the tokens.
    // The experts' counts come this way too, and are never negative.
    const std::span results(static_cast<TokenLogprob*>(host), bytes / sizeof(TokenLogprob));
    for (std::size_t i = 1; i < results.size(); ++i) {
      if (fault_ == Fault::kSkews) {
        results[i].logprob += 0.1F;
      } else if (fault_ == Fault::kFlipsABit && results[i].logprob < 0 && !std::exchange(flipped_, true)) {
        results[i].logprob = std::nextafter(results[i].logprob, 0.0F);
      }
    }
  }
  void wait() override {
    fault_.wait(Fault::kNeverIdle);
    inner_.wait();
  }
  std::unique_ptr<Event> make_event() override {
    fault_.wait(Fault::kStuckInCapture);
    return inner_.make_event();
  }
  std::unique_ptr<Graph> capture(const std::function<void()>& step) override { return inner_.capture(step); }

 private:
  Device& inner_;
  bool flipped_ = false;
  const std::atomic<Fault>& fault_;
};

class FailingBackend final : public Backend {
 public:
  FailingBackend(std::unique_ptr<Backend> inner, const std::atomic<Fault>& fault)
      : inner_(std::move(inner)), fault_(fault) {}

  void start(const Dimensions& dimensions, std::span<const std::size_t> part_ends) override {
    inner_->start(dimensions, part_ends);
    if (local_ranks().end() == ranks()) {
      last_ = std::make_unique<FailingDevice>(inner_->device(ranks() - 1), fault_);
    }
  }
  Device& device(int rank) override { return rank == ranks() - 1 ? *last_ : inner_->device(rank); }

  [[nodiscard]] std::string description() const override { return inner_->description(); }
  [[nodiscard]] int ranks() const override { return inner_->ranks(); }
  [[nodiscard]] Topology topology() const override { return inner_->topology(); }
  [[nodiscard]] bool has_graphs() const override { return inner_->has_graphs(); }
  [[nodiscard]] bool uses_host_memory() const override { return inner_->uses_host_memory(); }
  [[nodiscard]] bool has_links() const override { return inner_->has_links(); }
  [[nodiscard]] Range local_ranks() const override { return inner_->local_ranks(); }
  [[nodiscard]] Network* network() const override { return inner_->network(); }
  Ceilings measure_ceilings() override { return {}; }  // which would take a second
  LinkSurvey survey() override { return {}; }
  [[nodiscard]] std::size_t max_arena_bytes() const override { return inner_->max_arena_bytes(); }
  [[nodiscard]] std::size_t workspace_bytes(const Dimensions& dimensions) const override {
    return inner_->workspace_bytes(dimensions);
  }
  HostMemory allocate_host(std::size_t bytes) override { return inner_->allocate_host(bytes); }
  void release_part(int part) override { inner_->release_part(part); }
  void restore_part(int part) override { inner_->restore_part(part); }
  void abort() override { inner_->abort(); }
  std::vector<std::string> diagnose() override { return inner_->diagnose(); }

 private:
  std::unique_ptr<Backend> inner_;
  const std::atomic<Fault>& fault_;
  std::unique_ptr<Device> last_;
};

}  // namespace moebius
