// SGLang's flags for releasing memory to a trainer.
#pragma once

namespace moebius {

struct SleepOptions {
  bool announced = false;      // only reported: slime requires /server_info to repeat the flag that it expects
  bool keeps_weights = false;  // on the host, unless a release says otherwise
};

}  // namespace moebius
