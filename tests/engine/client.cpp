// A program other than gloam that drives an Engine, for test_engine.py. Each rank runs it.
//
//   gloam_engine_client CALLS.json OPTION_OF_TRAIN...
//
// The file has a list of "calls". Rank 0 prints a line for each: "result", and then that as JSON.
#include <deque>
#include <iostream>

#include "cli/settings.h"
#include "objectives/sft.h"

namespace gloam::test {
namespace {

// -sum(probability), at a temperature: a token's weight is its own probability.
class SummedProbability final : public Objective {
 public:
  explicit SummedProbability(double temperature) : temperature_(temperature) {}

  double loss(const Tensor& logprobs) const override {
    return -(logprobs.exp() * (logprobs != 0)).sum().item<double>();
  }
  Tensor weights(const Tensor& logprobs, const Tensor& /*rows*/) const override {
    require(temperature_ < kFailingTemperature, "the objective has failed.");
    return logprobs.exp();
  }
  double temperature() const override { return temperature_; }

 private:
  static constexpr double kFailingTemperature = 100;

  double temperature_;
};

// The sum of each sample's squared mean log-probability: a token's weight depends on its whole sample.
class SquaredMeans final : public Objective {
 public:
  explicit SquaredMeans(const Batch& batch) : batch_(&batch) {}

  double loss(const Tensor& logprobs) const override {
    return -(weights(logprobs, {}) * logprobs).sum().item<double>() / 2;
  }

  Tensor weights(const Tensor& logprobs, const Tensor& /*rows*/) const override {
    Tensors parts = logprobs.split_with_sizes(batch_->lengths());
    for (size_t index = 0; index < parts.size(); ++index) {
      const int64_t labels = batch_->samples()[index].labelled();
      parts[index] = (-2 * parts[index].sum() / (labels * labels)).expand_as(parts[index]);
    }
    return at::cat(parts);
  }

  int64_t samples_per_group() const override { return 1; }

 private:
  const Batch* batch_;
};

class Client {
 public:
  explicit Client(Engine& engine) : engine_(engine) {}

  Json call(const Json& call) {
    const std::string name = call.at("call");
    if (name == "backward") return backward(call);
    if (name == "step") return engine_.step(call.at("rate")).gradient_norm;
    if (name == "generate") {
      return engine_.generate({{call.at("prompt")}}, {.max_new_tokens = call.at("tokens").get<int64_t>()}).front().ids;
    }
    if (name == "logprobs") {
      const Tensor all =
          engine_.logprobs(batch_of(call), {Predict::kEveryToken, 1, call.value("starting_values", false)});
      return std::vector(all.const_data_ptr<float>(), all.const_data_ptr<float>() + all.numel());
    }
    if (name == "losses_under") {
      return engine_.losses_under(call.at("patterns").get<std::vector<std::string>>(), batch_of(call));
    }
    const fs::path folder = call.at("folder").get<std::string>();
    if (name == "save") engine_.save(folder);
    if (name == "save_state") engine_.save_state(folder);
    if (name == "load_state") engine_.load_state(folder, call.at("updates"));
    return engine_.updates();
  }

 private:
  Batch batch_of(const Json& call) {
    std::vector<Sample> samples;
    for (const Json& row : call.at("samples")) {
      const auto kept = [&](const char* key) {
        return std::span(tokens_.emplace_back(row.at(key).get<std::vector<int32_t>>()));
      };
      Sample& sample = samples.emplace_back(kept("input_ids"), kept("labels"));
      if (row.contains("weights")) sample.columns = {{"weights", at::tensor(row["weights"].get<std::vector<float>>())}};
    }
    return Batch(std::move(samples));
  }

  double backward(const Json& call) {
    const Batch batch = batch_of(call);
    const BackwardOptions options{.last_before_step = call.value("last", false)};
    const std::string objective = call.value("objective", "sft");
    if (objective == "sft") return engine_.backward(batch, Sft(batch), options).loss();
    if (objective == "squared means") return engine_.backward(batch, SquaredMeans(batch), options).loss();
    return engine_.backward(batch, SummedProbability(call.at("temperature")), options).loss();
  }

  Engine& engine_;
  std::deque<std::vector<int32_t>> tokens_;  // which the samples point into
};

void run(const Json& calls, const cli::Options& options) {
  const std::optional<Launch> launch = detect_launch();
  const auto world =
      launch ? std::make_unique<World>(*launch, options.get<double>("timeout")) : std::make_unique<World>();
  ops::prepare_cpu(1);
  if (options.get<std::string>("device") == "cuda") world->open_gpus();
  const TrainSettings settings = cli::train_settings(options, *world);
  TextWorker worker;
  Engine engine(find_folders(settings.job.sources, /*with_weights=*/true, worker, *world), settings.engine(), *world);
  Client client(engine);
  for (const Json& call : calls) {
    Json result;
    try {
      result = client.call(call);
    } catch (const Error& error) {
      result = {{"error", error.what()}};
    }
    if (world->leads()) std::cout << "result " << result << '\n' << std::flush;
  }
  world->leave();
}

}  // namespace
}  // namespace gloam::test

int main(int count, char** arguments) try {
  const gloam::Json script = gloam::parse_object(gloam::read_file(arguments[1]), arguments[1]);
  gloam::test::run(script.at("calls"), {"train", gloam::cli::kTrain, {arguments + 2, arguments + count}});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
