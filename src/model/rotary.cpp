#include "model/rotary.h"

#include <numbers>

namespace gloam {
namespace {

// Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
Tensor llama3_frequencies(const Tensor& frequencies, const Config& scaling) {
  const double low = scaling.number("low_freq_factor");
  const double high = scaling.number("high_freq_factor");
  const Tensor turns = frequencies * (scaling.number("original_max_position_embeddings") / (2 * std::numbers::pi));
  const Tensor kept = ((turns - low) / (high - low)).clamp(0, 1);
  return (1 - kept) * frequencies / scaling.number("factor") + kept * frequencies;
}

}  // namespace

// Angles are float32 products, as in transformers and the servers. More exact ones would be another model's.
Rotary::Rotary(const Config& config, int64_t width) {
  config.check(width % 2 == 0, "the rotary width is ", width, ", but must be even.");
  const char* key = config.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Config rope = config.has(key) ? config.section(key) : config;
  config.expect("partial_rotary_factor", 1);
  rope.expect("partial_rotary_factor", 1);
  const double base = rope.number("rope_theta", config.number("rope_theta", 10000));
  rope.check(base > 0, "rope_theta must be positive.");
  frequencies_ = at::pow(base, at::arange(0, width, 2, at::kFloat) / width).reciprocal();

  const std::string type = rope.text("rope_type", rope.text("type", "default"));
  if (type == "linear") {
    frequencies_ /= rope.number("factor");
  } else if (type == "llama3") {
    frequencies_ = llama3_frequencies(frequencies_, rope);
  } else {
    rope.check(type == "default", "rope_type is ", type, ", and gloam implements default, linear and llama3.");
  }
}

ops::Angles Rotary::at(const Tensor& positions) const {
  const Tensor angles = at::outer(positions.to(at::kFloat), frequencies_);
  return {angles.cos(), angles.sin()};
}

}  // namespace gloam
