#include "frontend/grammar/grammar_cost.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "frontend/grammar/schema_size.h"
#include "frontend/json/api_error.h"
#include "frontend/json/request_limits.h"
#include "text/grammar_lexemes.h"

namespace moebius {
namespace {

// Fitted to measurements: a schema of 10 properties holds 0.13 MB, and one of 1,500 holds 6.4 MB.
constexpr double kWorkBytesPerSubschema = 160.0;
constexpr std::size_t kHeldBytesPerWorkByte = 16;
constexpr std::size_t kLeastHeldBytes = 100U << 10U;
// Puts the longest regular expression among the work of medium size.
constexpr double kSquaredRegexBytesPerWorkByte = 256.0;

// Up to the brace that closes the first one, or all of `text` if none does.
std::string_view leading_object(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (in_string && text[at] == '\\') {
      ++at;
    } else if (text[at] == '"') {
      in_string = !in_string;
    } else if (!in_string && text[at] == '{') {
      ++depth;
    } else if (!in_string && text[at] == '}' && --depth == 0) {
      return text.substr(0, at + 1);
    }
  }
  return text;
}

// Also those in strings and comments, so that none hides behind a difference from llguidance's reading of the source.
std::vector<std::string_view> inline_schemas(std::string_view source) {
  std::vector<std::string_view> schemas;
  for (std::size_t at = source.find("%json"); (at = source.find('{', at)) != std::string_view::npos;
       at = source.find("%json", at)) {
    schemas.push_back(leading_object(source.substr(at)));
  }
  return schemas;
}

bool is_terminal(std::string_view name) {
  const std::size_t first = name.find_first_not_of('_');
  return first != std::string_view::npos && std::isupper(static_cast<unsigned char>(name[first])) != 0;
}

// A definition, or a directive such as %ignore.
struct Statement {
  std::string_view name;
  bool is_lexeme = true;  // a plain rule is none, though what it has between slashes is
  double bytes = 0.0;
  std::vector<std::string_view> terminals;
};

// A statement goes on over the lines that begin with "|". It is enough to err on the costly side.
std::vector<Statement> read_statements(std::string_view source, GrammarCost& cost) {
  std::vector<Statement> statements(1);
  bool line_begins = true;
  std::string_view previous;
  while (!source.empty()) {
    const std::string_view text = first_lexeme(source, R"(""//)");
    source.remove_prefix(text.size());
    line_begins = line_begins || text == "\n";
    if (is_blank(text)) {
      continue;
    }
    if (line_begins && text != "|") {
      statements.emplace_back();
    }
    Statement& statement = statements.back();
    const bool is_quoted = text.size() > 1 && (text[0] == '/' || text[0] == '"');
    const std::size_t bytes = is_quoted ? text.size() - 2 : text.size();
    if (is_name(text) && statement.name.empty()) {
      statement.name = text;
    } else if (is_name(text) && is_terminal(text)) {
      statement.terminals.push_back(text);
    } else if (text == ":" && previous == statement.name) {
      statement.is_lexeme = is_terminal(statement.name);
    } else if (!statement.is_lexeme && is_quoted) {
      cost.add_regex(bytes);
    } else {
      statement.bytes += static_cast<double>(std::max<std::size_t>(bytes, 1));
    }
    line_begins = previous == "lark" && text == "{";
    previous = text;
  }
  return statements;
}

// Also counts the keys of examples and the like, which only errs on the costly side.
void count_in_schema(const Json& value, GrammarCost& cost, double& properties, double& required) {
  if (kind_of(value) == JsonKind::kList) {
    for (std::size_t i = 0; i < size_of(value); ++i) {
      count_in_schema(item_of(value, i), cost, properties, required);
    }
  }
  if (kind_of(value) != JsonKind::kObject) {
    return;
  }
  for (const auto& [name, member] : members_of(value)) {
    if (name == "pattern" && kind_of(*member) == JsonKind::kString) {
      cost.add_regex(string_of(*member).size());
    } else if (name == "patternProperties" && kind_of(*member) == JsonKind::kObject) {
      std::ranges::for_each(members_of(*member), [&](const JsonMember& each) { cost.add_regex(each.name.size()); });
    } else if (name == "properties" || name == "required") {
      (name == "required" ? required : properties) += static_cast<double>(size_of(*member));
    }
    count_in_schema(*member, cost, properties, required);
  }
}

}  // namespace

void GrammarCost::add_regex(std::size_t bytes) { squared_regex_bytes_ += std::pow(static_cast<double>(bytes), 2); }

void GrammarCost::add_lark(std::string_view source, std::string_view field) {
  for (const std::string_view schema : inline_schemas(source)) {
    add_schema(*parse_object(schema, "what follows %json in `" + std::string(field) + "`", field));
  }
  std::vector<Statement> lexemes = read_statements(source, *this);
  std::erase_if(lexemes, [](const Statement& statement) { return !statement.is_lexeme; });
  // Each round writes out one more level of terminals. Those that still grow after the last are too deep.
  std::map<std::string_view, double> written_out;
  double squares = 0.0;
  for (std::size_t round = 0; round <= kMaxTerminalDepth; ++round) {
    std::map<std::string_view, double> next;
    const double before = std::exchange(squares, 0.0);
    for (const Statement& statement : lexemes) {
      double bytes = statement.bytes;
      for (const std::string_view name : statement.terminals) {
        bytes += written_out[name];
      }
      next[statement.name] = std::max(next[statement.name], bytes);
      squares += bytes * bytes;
    }
    if (squares == before) {
      squared_regex_bytes_ += squares;
      return;
    }
    written_out = std::move(next);
  }
  too_deep_ = true;
}

void GrammarCost::add_schema(const Json& schema) {
  double properties = 0.0;
  double required = 0.0;
  count_in_schema(schema, *this, properties, required);
  squared_properties_ += std::pow(std::max(properties, required), 2);
  const std::optional<double> size = written_out_size(schema, kMaxSubschemas - subschemas_);
  measurable_ = measurable_ && size.has_value();
  subschemas_ += size.value_or(0.0);
}

GrammarEstimate GrammarCost::estimate(std::size_t source_bytes) const {
  const double unwritten =
      (subschemas_ * kWorkBytesPerSubschema) + (squared_regex_bytes_ / kSquaredRegexBytesPerWorkByte);
  const std::size_t work_bytes = source_bytes + static_cast<std::size_t>(unwritten);
  return {.work_bytes = work_bytes,
          .held_bytes = kLeastHeldBytes + (kHeldBytesPerWorkByte * work_bytes),
          .subschemas = static_cast<int>(subschemas_)};
}

void GrammarCost::check(std::string_view field) const {
  if (!measurable_) {
    throw ApiError::in_field(field,
                             "cannot be enforced: in a schema that combines schemas, each `$ref` must be a plain "
                             "pointer to a part of it, such as #/$defs/Name, and only the root may have an `$id`");
  }
  if (subschemas_ > kMaxSubschemas) {
    throw ApiError::in_field(
        field, "is too costly to enforce: written out, it has more than " + std::to_string(kMaxSubschemas) +
                   " subschemas; put no constraint beside a `$ref`, `anyOf` or `oneOf`, and avoid `allOf`");
  }
  if (too_deep_) {
    throw ApiError::in_field(field, "is too costly to enforce: terminals may name one another " +
                                        std::to_string(kMaxTerminalDepth) + " deep, and none may name itself");
  }
  if (std::sqrt(squared_regex_bytes_) > kMaxRegexBytes) {
    throw ApiError::in_field(field,
                             "is too costly to enforce: a regular expression, or a terminal written out, may have " +
                                 std::to_string(kMaxRegexBytes) + " bytes, and fewer if there are several");
  }
  if (std::sqrt(squared_properties_) > kMaxSchemaProperties) {
    throw ApiError::in_field(field, "is too costly to enforce: a schema may have " +
                                        std::to_string(kMaxSchemaProperties) +
                                        " properties, and fewer if there are several");
  }
}

}  // namespace moebius
