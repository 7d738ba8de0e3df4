// What the replies of Anthropic's and OpenAI's newer APIs share: each is a list of blocks of reasoning, text and calls,
// and a stream opens, fills and closes one block at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/generation/reply_format.h"
#include "frontend/json/json_writer.h"
#include "frontend/openai/logprobs.h"
#include "frontend/openai/request.h"

namespace moebius {

enum class BlockKind : std::uint8_t { kReasoning, kText, kCall };

// Some or all of a block's content.
struct BlockText {
  std::string text;      // a call's is its arguments
  std::string logprobs;  // if the answer's were asked for: their JSON entries, with commas between
};

struct Block {
  BlockKind kind;
  std::size_t index = 0;
  BlockText content;
  std::string name;  // of a call, as is the id
  std::string call_id;
  bool cut_short = false;
};

struct ReplyTotals {
  std::size_t prompt_tokens = 0;
  std::size_t cached_tokens = 0;
  std::size_t tokens = 0;
  std::size_t reasoning_tokens = 0;
  std::optional<Finish> finish;
  std::string stop;  // the string that ended it, if one did
};

// For a reply of one choice. As in a chat, nothing is sent before the first token.
class BlockFormat : public ReplyFormat {
 public:
  [[nodiscard]] bool repeats_prompt() const final { return false; }
  [[nodiscard]] std::string whole(std::span<const std::vector<Piece>> choices) final;
  void append_events(int choice, const Piece& piece, std::string& events) final;
  [[nodiscard]] std::string_view terminator() const final { return {}; }

 protected:
  // `model` must outlive the format. A call's id begins with `call_prefix`, unless the model gives it one.
  BlockFormat(const ServedModel& model, const ParsedChat& chat, std::string_view call_prefix);

  [[nodiscard]] virtual std::string whole_reply() = 0;
  virtual void append_start(std::string& events) = 0;
  virtual void append_opening(const Block& block, std::string& events) = 0;
  virtual void append_delta(const Block& block, const BlockText& delta, std::string& events) = 0;
  virtual void append_closing(const Block& block, std::string& events) = 0;

  [[nodiscard]] const std::vector<Block>& blocks() const { return blocks_; }
  [[nodiscard]] const ReplyTotals& totals() const { return totals_; }
  [[nodiscard]] bool has_started() const { return has_started_; }

  // `write_members` gets a JsonWriter, and adds all but the event's type.
  static void append_event(std::string& events, std::string_view type, const auto& write_members) {
    JsonWriter json(events.append("event: ").append(type).append("\ndata: "));
    write_members(json.begin_object().key("type").string(type));
    json.end_object();
    events += "\n\n";
  }

 private:
  // `events` is null if the reply is to be whole.
  void take(const Piece& piece, std::string* events);
  void keep_logprobs(const Piece& piece);
  void release_text(std::string* events);
  void open(Block block, std::string* events);
  void extend(BlockKind kind, const BlockText& delta, std::string* events);

  const std::string_view call_prefix_;
  const std::uint64_t call_seed_;
  const bool hides_reasoning_;
  std::optional<LogprobsWriter> logprobs_;
  std::vector<Block> blocks_;
  ReplyTotals totals_;
  BlockText held_reasoning_;
  BlockText held_answer_;
  bool has_started_ = false;
};

}  // namespace moebius
