#include "frontend/grammar/lark_regex.h"

#include <algorithm>
#include <format>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "frontend/json/api_error.h"
#include "frontend/json/request_fields.h"
#include "frontend/json/request_limits.h"
#include "text/grammar_lexemes.h"

namespace moebius {
namespace {

// What `%import common.NAME` may name.
constexpr std::string_view kCommonTerminals = R"lark(
DIGIT: /[0-9]/
HEXDIGIT: /[0-9A-Fa-f]/
INT: DIGIT+
SIGNED_INT: /[-+]?/ INT
DECIMAL: INT "." INT? | "." INT
FLOAT: (INT | DECIMAL) /[Ee]/ SIGNED_INT | DECIMAL
SIGNED_FLOAT: /[-+]?/ FLOAT
NUMBER: (INT | DECIMAL) (/[Ee]/ SIGNED_INT)?
SIGNED_NUMBER: /[-+]?/ NUMBER
LCASE_LETTER: /[a-z]/
UCASE_LETTER: /[A-Z]/
LETTER: /[A-Za-z]/
WORD: LETTER+
CNAME: /[A-Z_a-z][0-9A-Z_a-z]*/
ESCAPED_STRING: "\"" /\\.|[^\n"\\]/* "\""
WS_INLINE: /[\t ]+/
WS: /[\t\n\f\r ]+/
CR: "\r"
LF: "\n"
NEWLINE: (CR? LF)+
SH_COMMENT: "#" /.*/
CPP_COMMENT: "//" /.*/
SQL_COMMENT: "--" /.*/
)lark";

using Lexemes = std::span<const std::string_view>;

// A statement goes on over the lines that begin with "|". A quotation keeps the flags that follow it.
std::vector<std::vector<std::string_view>> split_statements(std::string_view source) {
  std::vector<std::vector<std::string_view>> statements;
  for (bool line_begins = true; !source.empty();) {
    std::string_view text = first_lexeme(source, R"(""//)");
    if (text.starts_with('"') || (text.starts_with('/') && !is_blank(text))) {
      text = source.substr(0, source.find_first_not_of("imsu", text.size()));
    }
    source.remove_prefix(text.size());
    if (is_blank(text)) {
      line_begins = line_begins || text == "\n";
      continue;
    }
    if ((std::exchange(line_begins, false) && text != "|") || statements.empty()) {
      statements.emplace_back();
    }
    statements.back().push_back(text);
  }
  return statements;
}

[[noreturn]] void refuse_lexeme(Lexemes rest) {
  throw Error(rest.empty() ? "a line ends too early" : "`" + excerpt(rest.front()) + "` is misplaced or unsupported");
}

bool skip_lexeme(Lexemes& rest, std::string_view text) {
  const bool found = !rest.empty() && rest.front() == text;
  rest = rest.subspan(found ? 1 : 0);
  return found;
}

void require_lexeme(Lexemes& rest, std::string_view text) {
  if (!skip_lexeme(rest, text)) {
    refuse_lexeme(rest);
  }
}

std::string_view take_lexeme(Lexemes& rest, bool (*is_wanted)(std::string_view)) {
  if (rest.empty() || !is_wanted(rest.front())) {
    refuse_lexeme(rest);
  }
  return std::exchange(rest, rest.subspan(1)).front();
}

std::string take_count(Lexemes& rest) {
  return std::string(take_lexeme(
      rest, [](std::string_view text) { return text.find_first_not_of("0123456789") == std::string_view::npos; }));
}

// Empty if none comes next.
std::string take_repetition(Lexemes& rest) {
  for (const std::string_view mark : {"?", "*", "+"}) {
    if (skip_lexeme(rest, mark)) {
      return std::string(mark);
    }
  }
  if (!skip_lexeme(rest, "~")) {
    return {};
  }
  std::string counts = take_count(rest);
  if (skip_lexeme(rest, ".")) {
    require_lexeme(rest, ".");
    counts += "," + take_count(rest);
  }
  return "{" + counts + "}";
}

// Lark's strings are JSON's.
std::string take_literal(Lexemes& rest) {
  const std::string_view quoted = take_lexeme(rest, [](std::string_view text) { return text.starts_with('"'); });
  const std::size_t end = quoted.rfind('"') + 1;
  const auto holder = parse_object(std::format(R"({{"text":{}}})", quoted.substr(0, end)), excerpt(quoted));
  const std::string_view text = string_of(*member_of(*holder, "text"));
  std::string regex;
  for (const char byte : text) {
    const bool is_special = std::string_view(R"(\.+*?()|[]{}^$-)").find(byte) != std::string_view::npos;
    regex += byte == '\n' ? std::string("\\n") : std::string(is_special ? "\\" : "") + byte;
  }
  return end == quoted.size() ? regex : std::format("(?{}:{})", quoted.substr(end), regex);
}

// A terminal is matched whole, so anchors at its ends say nothing.
std::string take_expression(Lexemes& rest) {
  const std::string_view quoted =
      take_lexeme(rest, [](std::string_view text) { return text.starts_with('/') && text.rfind('/') > 0; });
  const std::size_t end = quoted.rfind('/');
  std::string_view regex = quoted.substr(1, end - 1);
  regex.remove_prefix(regex.starts_with('^') ? 1 : 0);
  regex.remove_suffix(regex.ends_with('$') && !regex.ends_with("\\$") ? 1 : 0);
  return std::format("(?{}:{})", quoted.substr(end + 1), regex);
}

class RegexWriter {
 public:
  explicit RegexWriter(std::string_view source) : statements_(split_statements(source)) {
    for (Lexemes rest : statements_) {
      if (!skip_lexeme(rest, "%")) {
        read_definition(rest);
      } else if (skip_lexeme(rest, "ignore")) {
        ignored_.push_back(rest);
      } else {
        read_import(rest);
      }
    }
  }

  std::string start() {
    for (const Lexemes ignored : ignored_) {
      append_within_limit(gap_, (gap_.empty() ? "" : "|") + whole(ignored, true));
    }
    gap_ = gap_.empty() ? "" : "(?:" + gap_ + ")*";
    return named("start");
  }

 private:
  struct Definition {
    Lexemes body;
    std::optional<std::string> regex;
    bool is_begun = false;
  };

  // The marks before a name and the priority after it only shape a parse's tree.
  void read_definition(Lexemes rest) {
    rest = rest.subspan(rest.front() == "?" || rest.front() == "!" ? 1 : 0);
    const std::string_view name = take_lexeme(rest, is_name);
    if (skip_lexeme(rest, ".")) {
      take_lexeme(rest, is_name);
    }
    require_lexeme(rest, ":");
    define(name, {.body = rest});
  }

  void read_import(Lexemes rest) {
    thread_local RegexWriter common(kCommonTerminals);
    require_lexeme(rest, "import");
    require_lexeme(rest, "common");
    const bool is_list = skip_lexeme(rest, "(");
    if (!is_list) {
      require_lexeme(rest, ".");
    }
    for (bool more = true; more; more = is_list && skip_lexeme(rest, ",")) {
      const std::string_view name = take_lexeme(rest, is_name);
      define(take_alias(rest).value_or(name), {.regex = common.named(name)});
    }
  }

  void define(std::string_view name, Definition definition) {
    if (!definitions_.emplace(name, std::move(definition)).second) {
      throw Error("`" + excerpt(name) + "` is defined twice");
    }
  }

  static std::optional<std::string_view> take_alias(Lexemes& rest) {
    if (!skip_lexeme(rest, "-")) {
      return std::nullopt;
    }
    require_lexeme(rest, ">");
    return take_lexeme(rest, is_name);
  }

  static bool names_terminal(std::string_view name) {
    return std::ranges::none_of(name, [](char byte) { return byte >= 'a' && byte <= 'z'; });
  }

  static void append_within_limit(std::string& regex, std::string_view more) {
    if (regex.append(more).size() > kMaxRegexBytes) {
      throw Error(std::format("written out as a regular expression, it has more than {} bytes", kMaxRegexBytes));
    }
  }

  // NOLINTBEGIN(misc-no-recursion)
  std::string named(std::string_view name) {
    const auto found = definitions_.find(name);
    if (found == definitions_.end()) {
      throw Error("`" + excerpt(name) + "` is not defined");
    }
    Definition& definition = found->second;
    if (!definition.regex && std::exchange(definition.is_begun, true)) {
      throw Error("`" + excerpt(name) + "` leads back to itself; repeat with * or + instead");
    }
    if (!definition.regex) {
      definition.regex = whole(definition.body, names_terminal(name));
    }
    return *definition.regex;
  }

  std::string whole(Lexemes body, bool in_terminal) {
    std::string regex = alternatives(body, in_terminal);
    if (!body.empty()) {
      refuse_lexeme(body);
    }
    return regex;
  }

  std::string alternatives(Lexemes& rest, bool in_terminal) {
    if (++depth_ > kMaxTerminalDepth) {
      throw Error(std::format("its names and brackets nest more than {} deep", kMaxTerminalDepth));
    }
    std::string regex;
    bool has_several = false;
    while (!rest.empty() && rest.front() != ")" && rest.front() != "]") {
      if (skip_lexeme(rest, "|")) {
        has_several = true;
        append_within_limit(regex, "|");
      } else if (!take_alias(rest)) {
        const std::string once = atom(rest, in_terminal);
        const std::string repetition = take_repetition(rest);
        append_within_limit(regex, repetition.empty() ? once : std::format("(?:{}){}", once, repetition));
      }
    }
    --depth_;
    return has_several ? "(?:" + regex + ")" : regex;
  }

  std::string atom(Lexemes& rest, bool in_terminal) {
    if (const bool is_optional = skip_lexeme(rest, "["); is_optional || skip_lexeme(rest, "(")) {
      const std::string inside = alternatives(rest, in_terminal);
      require_lexeme(rest, is_optional ? "]" : ")");
      return is_optional ? "(?:" + inside + ")?" : inside;
    }
    const std::string_view after = in_terminal ? std::string_view() : gap_;
    if (is_name(rest.front())) {
      const std::string_view name = take_lexeme(rest, is_name);
      return named(name).append(names_terminal(name) ? after : "");
    }
    if (rest.front().starts_with('/')) {
      return take_expression(rest).append(after);
    }
    const std::string first = take_literal(rest);
    if (!skip_lexeme(rest, ".")) {
      return first + std::string(after);
    }
    require_lexeme(rest, ".");
    return std::format("[{}-{}]{}", first, take_literal(rest), after);
  }
  // NOLINTEND(misc-no-recursion)

  const std::vector<std::vector<std::string_view>> statements_;
  std::map<std::string_view, Definition> definitions_;
  std::vector<Lexemes> ignored_;
  std::string gap_;  // what may follow each terminal of a rule
  std::size_t depth_ = 0;
};

}  // namespace

std::string lark_as_regex(std::string_view source) {
  if (source.size() > kMaxGrammarBytes) {
    throw Error(std::format("it has {} bytes, and may have {}", source.size(), kMaxGrammarBytes));
  }
  return RegexWriter(source).start();
}

}  // namespace moebius
