// From scored answers to samples, metrics and the lines of rollouts.jsonl.
#pragma once

#include "methods/rewards.h"

namespace gloam {

// A sample is a prompt and an answer's ids, as they were drawn. It has the sampler's column.
Experience experience_of(const Dataset& dataset, std::span<const AnswerGroup> groups, const Verdicts& verdicts,
                         Moment moment);

}  // namespace gloam
