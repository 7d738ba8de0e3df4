// The first half of starting up: deciding what the back end can hold, saying so, and giving it its arenas.
#pragma once

#include "device/backend.h"
#include "layout/deployment.h"
#include "model/spec.h"

namespace moebius {

// Ranks with links cannot switch directly.
Transfer transfer_for(const MemoryLimits& limits, const DeploymentOptions& options);

// Both throw what fit_deployment does. The first changes nothing.
Deployment fit_to_memory(const MemoryLimits& limits, const ModelSpec& model, const DeploymentOptions& options);
Deployment start_backend(Backend& backend, const ModelSpec& model, const DeploymentOptions& options);

// They lie among the weights, but are in no checkpoint.
void upload_tables(Backend& backend, const Deployment& deployment);

}  // namespace moebius
