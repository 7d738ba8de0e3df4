// A back end with a test's hooks in front of its exchanges, and with graphs even where the real one has none.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <utility>

#include "device/backend.h"

namespace moebius {

// Hooks run on the rank's thread.
struct Probes {
  std::function<void(int rank)> before_exchange = [](int) {};
  std::function<void(int rank, Device&, const Routed&)> before_dispatch = [](int, Device&, const Routed&) {};
  std::atomic<int> graph_launches = 0;
  std::atomic<int> overlaps = 0;
};

class ProbedDevice final : public Device, Exchange {
 public:
  ProbedDevice(Backend& backend, int rank, Probes& probes)
      : inner_(backend.device(rank)), has_graphs_(backend.has_graphs()), rank_(rank), probes_(probes) {}

  std::span<std::byte> arena() override { return inner_.arena(); }
  void bind_thread() override { inner_.bind_thread(); }
  Ops& ops() override { return inner_.ops(); }
  Intake& intake() override { return inner_.intake(); }
  Exchange& exchange() override { return *this; }
  void upload(void* target, const void* host, std::size_t bytes) override { inner_.upload(target, host, bytes); }
  void download(void* host, const void* source, std::size_t bytes) override { inner_.download(host, source, bytes); }
  void wait() override { inner_.wait(); }
  std::unique_ptr<Event> make_event() override { return inner_.make_event(); }

  // Making the same calls again is what a graph does, so the CPU can check padding too.
  std::unique_ptr<Graph> capture(const std::function<void()>& step) override {
    std::function<void()> replay = step;
    if (has_graphs_) {
      replay = [graph = std::shared_ptr(inner_.capture(step))] { graph->launch(); };
    }
    return std::make_unique<CountedGraph>(std::move(replay), probes_);
  }

 private:
  struct CountedGraph final : Graph {
    CountedGraph(std::function<void()> replay, Probes& probes) : replay(std::move(replay)), probes(probes) {}
    void launch() override {
      ++probes.graph_launches;
      replay();
    }
    std::function<void()> replay;
    Probes& probes;
  };

  Exchange& probed() {
    probes_.before_exchange(rank_);
    return inner_.exchange();
  }

  Links* links() override { return inner_.exchange().links(); }
  void barrier() override { probed().barrier(); }
  void embed(const Embedding& embedding, const Norm& norm, const Hidden& hidden,
             const std::optional<RowCounts>& rows) override {
    probed().embed(embedding, norm, hidden, rows);
  }
  void reduce_add_norm(const AddNorm& step) override { probed().reduce_add_norm(step); }
  const Bf16* join_columns(const Bf16* own, int rows, const ColumnCuts& cuts) override {
    return probed().join_columns(own, rows, cuts);
  }
  Routed dispatch(const Routed& routed, const RowCounts& rows) override {
    probes_.before_dispatch(rank_, inner_, routed);
    return probed().dispatch(routed, rows);
  }
  void combine_add_norm(const AddNorm& step, const RowCounts& rows) override { probed().combine_add_norm(step, rows); }
  [[nodiscard]] bool overlaps(int rows) const override { return inner_.exchange().overlaps(rows); }
  void overlap(const std::function<void()>& exchange, const std::function<void()>& work) override {
    ++probes_.overlaps;
    inner_.exchange().overlap(exchange, work);
  }
  void gather_rows(const Bf16* inputs, const RowCounts& rows, Bf16* joined) override {
    probed().gather_rows(inputs, rows, joined);
  }
  void scatter_logits(const float* shard, const Owner* owners, int rows, const RowCounts& most,
                      float* logits) override {
    probed().scatter_logits(shard, owners, rows, most, logits);
  }
  void share_tokens(const SampleBatch& samples, TokenId* last_tokens) override {
    probed().share_tokens(samples, last_tokens);
  }
  void transpose_blocks(std::byte* blocks, int groups, std::size_t block_bytes) override {
    probed().transpose_blocks(blocks, groups, block_bytes);
  }
  void copy_blocks(const std::byte* sources, std::byte* targets, std::size_t block_bytes, const BlockCopy* copies,
                   int count) override {
    probed().copy_blocks(sources, targets, block_bytes, copies, count);
  }

  Device& inner_;
  bool has_graphs_;
  int rank_;
  Probes& probes_;
};

class ProbedBackend final : public Backend {
 public:
  ProbedBackend(std::unique_ptr<Backend> inner, Probes& probes) : inner_(std::move(inner)), probes_(probes) {}

  [[nodiscard]] std::string description() const override { return inner_->description(); }
  [[nodiscard]] int ranks() const override { return inner_->ranks(); }
  [[nodiscard]] bool has_graphs() const override { return true; }
  [[nodiscard]] bool uses_host_memory() const override { return inner_->uses_host_memory(); }
  [[nodiscard]] Topology topology() const override { return inner_->topology(); }
  [[nodiscard]] bool has_links() const override { return inner_->has_links(); }
  Ceilings measure_ceilings() override { return inner_->measure_ceilings(); }
  LinkSurvey survey() override { return inner_->survey(); }
  [[nodiscard]] std::size_t max_arena_bytes() const override { return inner_->max_arena_bytes(); }
  [[nodiscard]] std::size_t workspace_bytes(const Dimensions& dimensions) const override {
    return inner_->workspace_bytes(dimensions);
  }
  void start(const Dimensions& dimensions, std::span<const std::size_t> part_ends) override {
    inner_->start(dimensions, part_ends);
    for (int rank = 0; rank < ranks(); ++rank) {
      devices_.emplace_back(*inner_, rank, probes_);
    }
  }
  Device& device(int rank) override { return devices_[rank]; }
  HostMemory allocate_host(std::size_t bytes) override { return inner_->allocate_host(bytes); }
  void release_part(int part) override { inner_->release_part(part); }
  void restore_part(int part) override { inner_->restore_part(part); }
  void abort() override { inner_->abort(); }

 private:
  std::unique_ptr<Backend> inner_;
  Probes& probes_;
  std::deque<ProbedDevice> devices_;
};

}  // namespace moebius
