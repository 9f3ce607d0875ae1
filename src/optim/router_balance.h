// Balancing experts without a loss: after each step, a router's bias moves toward the experts that had too few tokens.
#pragma once

#include "model/model.h"

namespace gloam {

// loads: [layers in use, experts], int64, counted over all ranks. bias += rate * sign(mean load - the expert's load).
void balance_routers(const Model& model, const Tensor& loads, double rate);

}  // namespace gloam
