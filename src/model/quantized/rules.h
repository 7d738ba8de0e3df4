// What a quantization config comes down to, whatever its dialect: rules that give modules their schemes.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "model/spec.h"
#include "model/tensors.h"

namespace moebius {

struct Module {
  std::string_view name;
  Role role = Role::kQuery;
};

using ModuleMatcher = std::function<bool(const Module&)>;

// The format may be BF16. Of INT4's encodings it has the likeliest: only the tensors tell their scales' type.
struct FormatRule {
  ModuleMatcher matches;
  Format format;
};

struct Quantization {
  Dialect dialect;
  std::vector<FormatRule> rules;  // the first that matches holds; with none, a module is BF16

  // A rule may know a module by any of its names.
  [[nodiscard]] Format format_for(const std::vector<std::string>& names, Role role) const {
    const auto rule = std::ranges::find_if(rules, [&](const FormatRule& each) {
      return std::ranges::any_of(names, [&](const std::string& name) { return each.matches({name, role}); });
    });
    return rule == rules.end() ? Format{} : rule->format;
  }
};

// Attention's projections, MLPs and experts: what every quantizer takes unless it is told otherwise. Not
// those with a row for each expert or head.
bool is_projection(const Module& module);
bool is_head(const Module& module);
bool is_routed_expert(const Module& module);

// Each pattern stands for whole parts of a name, between dots, and may have a shell's wildcards. So "gate" names a
// router and no gate_proj, and "mlp.experts" all that is inside.
ModuleMatcher match_parts(const std::vector<std::string>& patterns);
// One of Python's regular expressions, anchored at the start. Throws an Error, which starts with `setting`, if it is
// not one.
ModuleMatcher match_expression(const std::string& expression, std::string_view setting);
ModuleMatcher match_any(std::vector<ModuleMatcher> matchers);

}  // namespace moebius
