// Puts a survey of the ranks and their links into words.
#pragma once

#include <vector>

#include "check/checkup.h"
#include "device/survey.h"

namespace moebius {

// One for each rank, and then one for each pair of ranks, which is bad if the pair has a fault in either direction.
std::vector<Finding> link_findings(const LinkSurvey& survey);

// The same from the survey of each process, all of which call this.
std::vector<Finding> survey_processes(Backend& backend);

}  // namespace moebius
