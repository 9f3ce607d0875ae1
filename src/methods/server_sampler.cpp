#include "methods/server_sampler.h"

#include <chrono>

#include "base/log.h"
#include "weights/serving.h"

namespace gloam {
namespace {

constexpr int64_t kTokensToCheck = 512;
constexpr double kBeyondChance = 5;  // standard deviations of a sign test

void require_applied(const Engine& engine, bool by_vllm) {
  const Model& model = engine.model();
  require<SharedError>(engine.loaded().saves_only_factors(),
                       "--sampler hands the server an adapter, and servers take neither whole modules nor embeddings "
                       "from one. Leave those out, or let gloam sample by itself.");
  for (const Projection& projection : model.registry().projections) {
    if (!projection.adapted()) continue;
    if (const auto reason = by_vllm ? why_vllm_ignores(projection) : why_sglang_ignores(model, projection)) {
      fail<SharedError>("--sampler would not apply the adapter of ", projection.name(), ": ",
                        by_vllm ? "vLLM " : "SGLang ", *reason,
                        ". Train with the default --target-modules, or let gloam sample by itself.");
    }
  }
}

Tensor logprobs_of_base(Engine& engine, const Batch& batch, double temperature) {
  const auto mute = [&](bool muted) {
    for (Projection& projection : engine.model().registry().projections) projection.mute_adapter(muted);
  };
  mute(true);
  Tensor logprobs = engine.logprobs(batch, {.temperature = temperature});
  mute(false);
  return logprobs;
}

}  // namespace

ServerSampler::ServerSampler(const OnPolicySettings& settings, const Engine& engine, GoBetween& go_between,
                             const fs::path& scratch)
    : go_between_(&go_between),
      address_{{"url", settings.sampler.value_or("")}, {"timeout", settings.server_timeout}},
      scratch_(fs::absolute(scratch)),
      version_(
          go_between.world().from_leader([] { return std::chrono::system_clock::now().time_since_epoch().count(); })) {
  Json request{{"op", "open_server"}, {"temperature", settings.loss.temperature}};
  request.update(address_);
  const Json server = go_between.ask(request);
  name_ = server.at("server");
  require_applied(engine, name_ == "vLLM");
  log::info("Answers come from ", name_, ", which serves ", server.at("model").get<std::string>(), ".");
}

ServerSampler::~ServerSampler() {
  try {
    Json request{{"op", "close_server"}};
    request.update(address_);
    if (answers_ && go_between_->world().leads()) go_between_->worker().request(request);
  } catch (const std::exception& error) {
    log::warning(name_, " still has this run's last adapter: ", error.what());
  }
  remove_adapter();
}

void ServerSampler::remove_adapter() const {
  std::error_code left_to_the_next_run;
  if (!adapter_.empty() && go_between_->world().leads()) fs::remove_all(adapter_, left_to_the_next_run);
}

// Servers cache prefixes by an adapter's name and path, so each version has its own of both.
std::vector<Answer> ServerSampler::draw(Engine& engine, const std::vector<Prompt>& prompts, const Sampling& sampling) {
  std::vector<int64_t> rooms;
  Json ids = Json::array();
  for (const Prompt& prompt : prompts) {
    rooms.push_back(engine.room_after(prompt, sampling));
    ids.push_back(prompt.ids);
  }
  remove_adapter();
  adapter_ = staging_path(scratch_ / concat("sampler-", ++version_));
  engine.save(adapter_);
  Json request{{"op", "draw"},
               {"adapter", adapter_.string()},
               {"prompts", ids},
               {"answers_per_prompt", sampling.answers_per_prompt},
               {"max_new_tokens", rooms},
               {"temperature", sampling.rule.temperature},
               {"stop_ids", sampling.stop_ids},
               {"seed", sampling.seed % INT32_MAX}};
  request.update(address_);
  answers_ = false;
  const Json result = go_between_->ask(request);
  answers_ = true;
  const int64_t vocabulary = engine.model().config().size("vocab_size");
  std::vector<Answer> answers;
  for (const Json& drawn : result.at("answers")) {
    Answer& answer = answers.emplace_back(Answer{drawn.at("ids"), drawn.at("logprobs"), Finish::kLength});
    require<SharedError>(!answer.ids.empty() && std::ranges::max(answer.ids) < vocabulary, name_,
                         " gave an answer that is empty, or beyond this model's vocabulary. Check what it serves.");
    if (std::ranges::count(sampling.stop_ids, answer.ids.back()) > 0) answer.finish = Finish::kStop;
  }
  return answers;
}

void ServerSampler::check(Engine& engine, std::span<const Sample> samples, double temperature) const {
  size_t count = 0;
  for (int64_t tokens = 0; count < samples.size() && tokens < kTokensToCheck;) tokens += samples[count++].labelled();
  const Batch batch({samples.begin(), samples.begin() + static_cast<std::ptrdiff_t>(count)});
  const Labels labels(batch);
  const Tensor theirs = labels.of_tokens(batch.column(kSamplerColumn));
  const Tensor to_adapted = (theirs - labels.of_rows(engine.logprobs(batch, {.temperature = temperature}))).abs();
  const Tensor to_base = (theirs - labels.of_rows(logprobs_of_base(engine, batch, temperature))).abs();
  const auto for_base = (to_base < to_adapted).sum().item<double>();
  const auto for_adapted = (to_adapted < to_base).sum().item<double>();
  require<SharedError>(for_base - for_adapted <= kBeyondChance * std::sqrt(for_base + for_adapted), name_,
                       " has loaded the adapter but does not apply it: ", for_base, " of ", batch.labelled(),
                       " log-probabilities are closer to the base model's. `gloam verify --server` shows which modules "
                       "it leaves out.");
}

}  // namespace gloam
