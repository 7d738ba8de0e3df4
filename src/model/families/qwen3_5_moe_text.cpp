#include "model/family.h"

namespace moebius::families {

// As transformers saves the language model without its vision tower.
Family qwen3_5_moe_text() { return qwen3_5_moe(); }

}  // namespace moebius::families
