// Requests that grow over several steps, from their first token on, laid out as a scheduler might.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "device/reference.h"

namespace moebius {

// A request's part in a step.
struct Turn {
  int request = kPadding;
  int tokens = 1;
  bool snapshots = false;  // each row that ends a page writes a state
  bool moves = false;      // its last row does not write the state that was read, which stays for forks
  int fork_of = -1;        // a new request shares this one's first `fork_at` tokens, which are whole pages
  int fork_at = 0;
};

struct Turns {
  std::vector<Turn> decodes;
  std::vector<Turn> chunks;
};

using Script = std::vector<Turns>;

// Each request takes its prompt in one step, and then all decode together, with padding.
Script prompts_then_decodes(const Indices& prompts, int decode_steps);
// Chunks that start and end anywhere in a page, among decodes and padding. No context passes 170 tokens.
Script mixed_script();
// Requests that go on from snapshots, and from states that their owners have moved on from.
Script forking_script();

struct StoryToken {
  int position = 0;
  int previous = -1;  // the token before it
  int slot = 0;
};

struct StoryStep {
  Indices tokens;  // of each row, or -1 for padding
  Indices positions;
  Indices slots;
  Indices read_states;
  Indices written_states;
  std::vector<Chunk> chunks;
  int decode_rows = 0;

  [[nodiscard]] int rows() const { return static_cast<int>(tokens.size()); }
};

// Slots, pages and states are scattered. Page 0 is nobody's, and fills the unused entries of the table.
class Story {
 public:
  // `backwards` reverses the order of each step's decodes and chunks, and scatters differently. Tokens keep their ids.
  explicit Story(const Script& script, bool backwards = false);

  [[nodiscard]] const std::vector<StoryStep>& steps() const { return steps_; }
  [[nodiscard]] const std::vector<StoryToken>& tokens() const { return tokens_; }
  // Those of its request, by position, up to itself.
  [[nodiscard]] Indices context_of(int token) const;
  [[nodiscard]] int page_of(int token) const;

  [[nodiscard]] const Indices& table() const { return table_; }
  [[nodiscard]] int pages_per_slot() const { return pages_per_slot_; }
  [[nodiscard]] int pages() const { return pages_; }
  [[nodiscard]] int states() const { return states_; }

  // Just large enough for it.
  [[nodiscard]] Dimensions dimensions(int hidden, std::vector<Mixer> mixers) const;

 private:
  struct Request {
    Indices tokens;
    Indices pages;
    int state = -1;
    std::map<int, int> kept_states;  // by how many tokens they have seen
  };

  StoryStep take(const Turn& turn);
  void scatter(std::uint64_t seed);

  std::map<int, Request> requests_;
  std::vector<StoryToken> tokens_;
  std::vector<StoryStep> steps_;
  Indices table_;
  int pages_per_slot_ = 0;
  int pages_ = 1;
  int states_ = 1;
};

}  // namespace moebius
