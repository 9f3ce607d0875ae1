// The step that `verify` takes.
#pragma once

#include "methods/method.h"
#include "tasks/job.h"

namespace gloam {

// That of the run's first step, unless its samples are too short or unlabelled to show anything. A group of answers
// with equal rewards is given others, so that it has a gradient.
Experience first_telling_experience(Job& job, const TrainSettings& settings, Method& method);

}  // namespace gloam
