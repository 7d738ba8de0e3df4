#include "model/family.h"

#include <format>
#include <string>

#include "base/error.h"

namespace moebius {
namespace {

Family with_type(Family family, std::string_view model_type) {
  family.model_type = model_type;
  return family;
}

}  // namespace

const Family& find_family(std::string_view model_type) {
  static const std::vector<Family> all = {
#define MOEBIUS_FAMILY(name) with_type(families::name(), #name),
#include "families.inc"
#undef MOEBIUS_FAMILY
  };
  for (const Family& family : all) {
    if (family.model_type == model_type) {
      return family;
    }
  }
  std::string known;
  for (const Family& family : all) {
    known += std::format("{}{}", known.empty() ? "" : ", ", family.model_type);
  }
  throw Error(std::format("config.json: model_type \"{}\" is not supported; use a model of one of these types: {}",
                          model_type, known));
}

}  // namespace moebius
