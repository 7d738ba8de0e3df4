// Gives a reply's tokens their text, sorts out its reasoning and tool calls, and ends it at a stop string in its
// answer.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/model/served_model.h"
#include "schedule/request.h"
#include "text/reasoning_parser.h"
#include "text/stop_strings.h"
#include "text/stream_decoder.h"
#include "text/tool_call_parser.h"

namespace moebius {

struct TextOptions {
  std::vector<std::string> stops;
  bool show_stop = false;  // the stop string or stop token is part of the text
  int min_tokens = 0;      // none of which completes a stop string
  SpecialTokens special = SpecialTokens::kWithout;
  ReasoningPhase reasoning = ReasoningPhase::kAnswer;  // that the reply begins in
  bool separate_reasoning = true;                      // or else it stays in the text, with its markers
  bool raw = false;                   // all that the model wrote is text, with the markers that would have been parsed
  bool exact_answer = false;          // a grammar spells all of it, so it keeps its first newlines
  const ToolFormat* calls = nullptr;  // to look for
  std::shared_ptr<const ToolTypes> types;  // of their arguments
  bool only_one_call = false;

  // Whether the text can end a reply before the engine does.
  [[nodiscard]] bool may_end_reply() const { return !stops.empty() || only_one_call; }
};

// Its text, reasoning and calls are what can be sent now, which may include earlier tokens' and lack this one's.
struct Piece {
  Output output;  // its `finish` is also set by a stop string, and by the only call's end
  std::string text;
  std::string reasoning;
  std::vector<ToolCallPart> calls;
  std::string_view bytes;    // what this token adds to the reply, sooner or later: nothing if it is a hidden one
  int reasoning_tokens = 0;  // that have proved to be reasoning or its markers, which may include earlier ones
  bool is_markup = false;    // the token is part of a header, or of the gap after the reasoning
  bool in_call = false;      // the last call is not complete
  std::string stop;          // the string that ended the reply, if one did
};

class ReplyDecoder {
 public:
  // `model` must outlive the decoder and its pieces. A grammar takes markers for text, so a `guided` reply shows them.
  ReplyDecoder(const ServedModel& model, const TextOptions& options, bool guided);

  // Takes the outputs in order, until a piece has `finish`.
  [[nodiscard]] Piece decode(Output output);

 private:
  std::string take_text(Piece& piece);
  std::string take_answer(std::string_view text, bool by_the_model, Piece& piece);
  std::string cut_at_stop(StopStrings& stops, std::string_view text, Piece& piece) const;

  std::optional<StreamDecoder> stream_;
  StopStrings marker_stops_;  // those that have a marker of reasoning in them, and so look at all the text
  StopStrings stops_;
  ReasoningParser reasoning_;
  std::optional<ToolCallParser> calls_;
  std::string_view opening_;  // the prompt's marker of reasoning, until the text has repeated it
  bool show_stop_;
  bool separate_reasoning_;
  int min_tokens_;
  int tokens_ = 0;
  int reasoning_tokens_ = 0;
};

}  // namespace moebius
