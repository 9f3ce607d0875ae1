#include "tasks/comparison.h"

#include <limits>

namespace gloam {
namespace {

// Two draws of rounding noise differ, and a layout adds roundings of its own, such as those of partial sums.
constexpr double kNoiseMargin = 6;
// Sums in another order, which perturbing one run does not imitate, differ by a few hundred float32 roundings.
constexpr double kLeastTolerance = 3e-5;
constexpr double kLeastToleranceOfNumbers = 1e-5;
constexpr double kFloat32Rounding = std::numeric_limits<float>::epsilon();

double length_of(const Tensor& tensor) { return tensor.to(at::kDouble).norm().item<double>(); }

double relative(double size, double to) { return size == 0 ? 0 : size / to; }

std::string diagnose(const Tensor& found, const Tensor& right, const char* noun) {
  if (!found.isfinite().all().item<bool>()) return "not finite";
  if (length_of(found) == 0) return concat("no ", noun);
  if (length_of(right) == 0) return "should be zero";
  const double factor = (found.to(at::kDouble) * right).sum().item<double>() / std::pow(length_of(right), 2);
  const double error = length_of(found - right);
  if (factor <= 0 || length_of(found - factor * right) > error / 3) {
    return concat("off by ", fixed(100 * error / length_of(right), 2), "%");
  }
  return factor > 1 ? concat(fixed(factor, 2), " times too large") : concat(fixed(1 / factor, 2), " times too small");
}

}  // namespace

std::vector<Finding> compare_gradients(const std::vector<const Parameter*>& parameters, const NamedTensors& found,
                                       const NamedTensors& right, const Coverage& coverage) {
  std::vector<Finding> findings;
  for (const Parameter* parameter : parameters) {
    const auto add = [&](const std::string& suffix, const auto& part_of) {
      const Tensor& ours = part_of(found.at(parameter->name));
      const Tensor& truth = part_of(right.at(parameter->name));
      const double size = length_of(truth);
      const bool untaught = size == 0 && !coverage.surely_exercises(*parameter);
      findings.push_back(
          {.name = parameter->name + suffix,
           .kind = kind_of(parameter->name) + suffix,
           .error = untaught && ours.isfinite().all().item<bool>() ? 0 : relative(length_of(ours - truth), size),
           .noise = 0,
           .tolerance = kLeastTolerance,
           .symptom = diagnose(ours, truth, "gradient"),
           .dead = size == 0 && !parameter->routed && !untaught,
           .untaught = untaught});
    };
    const Bands& bands = parameter->bands;
    if (bands.parts.empty()) add("", std::identity());
    for (const Bands::Band& band : bands.parts) {
      add(concat(" (", band.name, ")"),
          [&](const Tensor& whole) { return band_rows(whole, 0, bands.block, band.rows); });
    }
  }
  return findings;
}

Finding compare_numbers(const std::string& name, double found, double right, double rounding) {
  const double size = std::max(std::abs(right), rounding);
  return {.name = name,
          .kind = name,
          .error = found == right ? 0 : std::abs(found - right) / size,
          .noise = 0,
          .tolerance = kLeastToleranceOfNumbers + relative(rounding, size),
          .symptom = concat(found, " against ", right)};
}

// A tensor with few elements, or few tokens, gives a poor estimate of its own noise. Its kind gives a steadier one.
void allow_for_noise(std::vector<Finding>& findings, const std::vector<Finding>& draw) {
  std::map<std::string, std::vector<double>> noise_of_kind;
  for (size_t index = 0; index < findings.size(); ++index) {
    Finding& finding = findings[index];
    if (std::isfinite(draw[index].error)) finding.noise = std::max(finding.noise, draw[index].error);
    if (finding.noise > 0) noise_of_kind[finding.kind].push_back(finding.noise);
  }
  for (auto& [kind, noises] : noise_of_kind) std::ranges::sort(noises);
  for (Finding& finding : findings) {
    const std::vector<double>& noises = noise_of_kind[finding.kind];
    const double usual = noises.empty() ? 0 : noises[noises.size() / 2];
    finding.tolerance = std::max(finding.tolerance, kNoiseMargin * std::max(finding.noise, usual));
  }
}

std::vector<Finding> compare_updates(const NamedTensors& before, const NamedTensors& found, const NamedTensors& right) {
  std::vector<Finding> findings;
  for (const auto& [name, start] : before) {
    const Tensor ours = found.at(name) - start;
    const Tensor truth = right.at(name) - start;
    // An update is only as exact as the weight that it is added to.
    const double noise = length_of(truth) == 0 ? 0 : kFloat32Rounding * length_of(start) / length_of(truth);
    findings.push_back({.name = name,
                        .kind = kind_of(name),
                        .error = relative(length_of(ours - truth), length_of(truth)),
                        .noise = noise,
                        .tolerance = kLeastTolerance + noise,
                        .symptom = diagnose(ours, truth, "update")});
  }
  return findings;
}

}  // namespace gloam
