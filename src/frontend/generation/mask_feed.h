// Tells the engine which tokens each choice of a guided request may have next, working them out on the workers'
// threads.
//
// The choices are dealt to a few strands. Those of a strand share a lexer and take turns, so however many choices a
// request has, it has only a few lexers in memory and a few masks in the workers' queue.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "frontend/generation/workers.h"
#include "text/reply_guide.h"

namespace moebius {

class MaskFeed : public std::enable_shared_from_this<MaskFeed> {
 public:
  // `guide` has accepted nothing. `admitted_bytes` is the memory that the queue has counted for all the choices.
  // `on_failure` is called if the grammar proves too costly. The requests then wait to be cancelled.
  MaskFeed(Engine& engine, Workers& workers, const ReplyGuide& guide, int choices, std::size_t admitted_bytes,
           std::function<void(std::string cause)> on_failure);
  ~MaskFeed();

  // Both return at once. Call this one when the engine has all the choices,
  void start(std::vector<RequestId> ids);
  // and this one with each of their outputs, even before that.
  void advance(int choice, const Output& output);

 private:
  struct Choice;
  struct Strand;
  struct Event;

  void wake(Strand& strand);
  void take_turn(Strand& strand);
  void begin_choice(Strand& strand);
  void handle(Strand& strand, const Event& event);
  void grant(Strand& strand, int choice);
  void count_memory(std::size_t& counted_bytes, std::size_t bytes);

  Engine& engine_;
  Workers& workers_;
  const int free_tokens_;  // that every choice begins with
  const std::size_t admitted_bytes_;
  const std::function<void(std::string)> on_failure_;
  std::vector<RequestId> ids_;
  std::vector<Choice> choices_;
  std::vector<Strand> strands_;
  const int most_room_;  // for open choices, in each strand
  std::atomic<std::int64_t> held_bytes_ = 0;
};

}  // namespace moebius
