#include "model/family.h"

namespace moebius::families {

Family kimi_k25() {
  Family family = deepseek_v3();
  family.architectures = {"KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"};
  family.text_types = {"kimi_k2", "deepseek_v3"};
  return family;
}

}  // namespace moebius::families
