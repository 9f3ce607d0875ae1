#include "model/layers/rope.h"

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

// With what transformers fills in for a scaling that does not say from which length it starts, or by which factor.
Config rope_section(const Config& config) {
  const char* key = config.value("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  if (!config.has(key)) return {Json::object(), config.where()};
  const std::string original = "original_max_position_embeddings";
  const double longest = config.number("max_position_embeddings");
  Json values = config.section(key).values();
  if (config.has(original)) values[original] = config.value(original);
  const Config rope = Config(values, config.section(key).where()).with_defaults({{original, longest}});
  return values.contains("factor") ? rope.with_defaults({{"factor", longest / rope.number(original)}}) : rope;
}

std::string rope_type(const Config& rope) { return rope.text("rope_type", rope.text("type", "default")); }

// YaRN does the same, but draws its blend over the channels and not over the frequencies.
Tensor yarn_frequencies(const Tensor& frequencies, const Config& scaling, double base) {
  scaling.expect("truncate", true);
  const auto pairs = static_cast<double>(frequencies.size(0));
  const auto pair_with = [&](double turns) {
    return pairs * std::log(scaling.number("original_max_position_embeddings") / (turns * 2 * std::numbers::pi)) /
           std::log(base);
  };
  const double first = std::max(std::floor(pair_with(scaling.number("beta_fast", 32))), 0.0);
  const double last = std::min(std::ceil(pair_with(scaling.number("beta_slow", 1))), 2 * pairs - 1);
  const Tensor slowed = ((at::arange(pairs, at::kFloat) - first) / (last == first ? 1e-3 : last - first)).clamp(0, 1);
  return slowed * frequencies / scaling.number("factor") + (1 - slowed) * frequencies;
}

double yarn_gain(const Config& scaling, double weight) {
  return 1 + 0.1 * weight * std::log(std::max(scaling.number("factor"), 1.0));
}

double yarn_magnitude(const Config& scaling) {
  const double rope = scaling.number("mscale", 0);
  const double all = scaling.number("mscale_all_dim", 0);
  return scaling.number("attention_factor", rope > 0 && all > 0 ? yarn_gain(scaling, rope) / yarn_gain(scaling, all)
                                                                : yarn_gain(scaling, 1));
}

}  // namespace

int64_t rotary_width(const Config& config, int64_t head_width, std::optional<double> usual_share) {
  constexpr const char* kKey = "partial_rotary_factor";
  const Config rope = rope_section(config);
  if (!usual_share) {
    config.expect(kKey, 1);
    rope.expect(kKey, 1);
    return head_width;
  }
  const double share = rope.number(kKey, config.number(kKey, usual_share));
  config.check(share <= 1, kKey, " is ", share, ", but must be at most 1.");
  return static_cast<int64_t>(static_cast<double>(head_width) * share);
}

double long_context_sharpening(const Config& config) {
  const Config rope = rope_section(config);
  return rope_type(rope) == "default" ? 1 : std::pow(yarn_gain(rope, rope.number("mscale_all_dim", 0)), 2);
}

// Angles are float32 products, as in transformers and the servers. More exact ones would be another model's.
Rope::Rope(const Config& config, int64_t width) {
  config.check(width % 2 == 0, "the rotary width is ", width, ", but must be even.");
  const Config rope = rope_section(config);
  const double base = rope.number("rope_theta", config.number("rope_theta", 10000));
  rope.check(base > 0, "rope_theta must be positive.");
  frequencies_ = at::pow(base, at::arange(0, width, 2, at::kFloat) / width).reciprocal();

  const std::string type = rope_type(rope);
  if (type == "linear") {
    frequencies_ /= rope.number("factor");
  } else if (type == "llama3") {
    frequencies_ = llama3_frequencies(frequencies_, rope);
  } else if (type == "yarn") {
    frequencies_ = yarn_frequencies(frequencies_, rope, base);
    magnitude_ = yarn_magnitude(rope);
  } else {
    rope.check(type == "default", "rope_type is ", type, ", and gloam implements default, linear, llama3 and yarn.");
  }
}

ops::Angles Rope::at(const Tensor& positions) const {
  const Tensor angles = at::outer(positions.to(at::kFloat), upload(frequencies_.to(at::kFloat), positions.device()));
  return {angles.cos() * magnitude_, angles.sin() * magnitude_};
}

}  // namespace gloam
