// How fast a rank's hardware is taken to be, for the estimate of a step's time.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "tensor/tensor.h"

namespace gloam {

// Each is for one rank, and for one second. The others than the first count bytes, in one direction.
struct Rates {
  double multiply_adds;  // that a large matmul sustains
  double memory;
  double within_machine;
  double between_machines;
  double host;        // between a GPU and its host
  double disk = 2e9;  // which a machine's ranks share
};

struct Card {
  std::string_view name;
  double memory_bytes;  // as CUDA reports them
  Rates rates;
};

std::span<const Card> known_cards();

// For a card that has no name.
const Card& usual_card();

// What a card or a machine that is sold as so many "GB" has. Any size that is not in whole GB stays as it is.
double usable_bytes(double nominal);

// Times some matmuls on this machine, for a rank of so many threads.
Rates measure_cpu(at::ScalarType type, double threads);

}  // namespace gloam
