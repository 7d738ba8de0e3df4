#include "model/family.h"

namespace moebius::families {

Family kimi_k2() { return deepseek_v3(); }

}  // namespace moebius::families
