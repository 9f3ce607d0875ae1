// A call has up to three parts. Rank 0 *prepares* it alone, so that bad input fails before any other rank hears of it.
// Then all ranks *run* it, and rank 0 *presents* the result.
#include "tasks/remote_engine.h"

#include "base/log.h"
#include "base/random.h"
#include "data/token_rows.h"
#include "methods/scoring.h"
#include "objectives/given_gradient.h"
#include "objectives/sft.h"
#include "run/checkpoints.h"
#include "tasks/habits.h"
#include "tasks/memory.h"
#include "tasks/prompter.h"
#include "weights/serving.h"

namespace gloam {
namespace {

template <typename Value>
std::optional<Value> optional_field(const Json& call, const char* key) {
  return call.at(key).is_null() ? std::nullopt : std::optional(call[key].get<Value>());
}

std::vector<TokenRow> token_rows_of(const Json& samples) {
  std::vector<TokenRow> rows;
  for (const Json& sample : samples) {
    rows.push_back({sample.at("input_ids"), sample.at("labels"), sample.value("weights", std::vector<float>())});
  }
  return rows;
}

class RemoteEngine {
 public:
  RemoteEngine(const RemoteSettings& settings, LineSocket& caller, World& world)
      : settings_(settings),
        caller_(caller),
        world_(world),
        engine_(find_folders(settings.sources, /*with_weights=*/true, worker_, world), settings.engine, world,
                [&](const LoadedModel& declared) { return fit_weights(settings.engine, declared, world); }),
        prompter_(worker_, engine_.loaded().folders().text, settings.text_options),
        fingerprint_(concat(std::hex, engine_.loaded().fingerprint(ByteSample::kStrides))) {
    world.require_agreement({{kWeightsKey, fingerprint_}});
    log::info(settings.sources.model, ": ", engine_.loaded().describe(), ", on ", engine_.model().mesh().describe());
    if (trains()) warn_about_serving(engine_.model(), !engine_.loaded().whole_tensors().empty());
  }

  void serve() {
    reply("result", nullptr);
    for (Json call; !(call = world_.from_leader([this] { return next_call(); })).is_null();) {
      const Method& method = method_of(call);
      Json result;
      try {
        result = (this->*method.run)(call);
      } catch (const std::exception& error) {
        // Other ranks may be waiting for this one.
        if (world_.size() > 1 && dynamic_cast<const SharedError*>(&error) == nullptr) throw;
        reply("error", message_of(error));
        continue;
      }
      if (!world_.leads()) continue;
      try {
        reply("result", method.present != nullptr ? (this->*method.present)(result) : result);
      } catch (const Error& error) {
        reply("error", error.what());
      }
    }
  }

 private:
  using Part = Json (RemoteEngine::*)(Json& value);

  // Without `run`, what `prepare` returns is the result.
  struct Method {
    Part prepare;
    Part run = nullptr;
    Part present = nullptr;
  };

  static const Method& method_of(const Json& call) {
    using Self = RemoteEngine;
    static const std::map<std::string, Method> kMethods{
        {"cancel", {&Self::as_it_is}},
        {"tokenize", {&Self::tokenize}},
        {"logprobs", {&Self::prepare_samples, &Self::logprobs}},
        {"backward", {&Self::prepare_samples, &Self::backward}},
        {"discard_gradients", {&Self::as_it_is, &Self::discard_gradients}},
        {"step", {&Self::as_it_is, &Self::step}},
        {"generate", {&Self::prepare_prompts, &Self::generate, &Self::present_answers}},
        {"save", {&Self::prepare_save, &Self::save}},
        {"save_state", {&Self::prepare_save, &Self::save_state}},
        {"load_state", {&Self::prepare_load, &Self::load_state}}};
    return kMethods.at(call.at("call"));
  }

  bool trains() const { return settings_.engine.tuning.tuner != Tuner::kNone; }
  bool is_cancelled() const { return world_.leads() && caller_.has_input(); }

  void reply(const char* kind, const Json& value) const {
    if (world_.leads()) caller_.write_line(to_line({{"id", id_}, {kind, value}}));
  }

  // The next one that all ranks must run, prepared. Null once the caller has gone.
  Json next_call() {
    while (const std::optional<std::string> line = caller_.read_line()) {
      try {
        ++id_;  // as the caller counts, in case the line cannot be read
        Json call = parse_object(*line, "the call");
        id_ = call.at("id");
        const Method& method = method_of(call);
        Json prepared = (this->*method.prepare)(call);
        if (method.run != nullptr) return prepared;
        reply("result", prepared);
      } catch (const std::exception& error) {
        reply("error", message_of(error));
      }
    }
    return nullptr;
  }

  Json as_it_is(Json& call) { return call; }  // NOLINT(*-to-static): it is a Part

  // One sample for each row.
  Json tokenize(Json& call) {
    Json rows = std::move(call.at("rows"));
    require(!rows.empty(), "there are no rows.");
    const auto name = [](size_t index) { return concat("rows[", index, "]"); };
    if (std::ranges::any_of(rows, needs_worker)) {
      const Json request{{"op", "tokenize"},
                         {"model", engine_.loaded().folders().text.string()},
                         {"dataset", std::exchange(rows, Json::array())},
                         {"options", settings_.text_options},
                         {"processes", 1}};
      std::vector<size_t> numbers;
      worker_.request(request, [&](const Json& line) {
        if (line.contains("note")) return log::warning_once(line["note"]);
        numbers.push_back(rows.emplace_back(line.at("row")).at("number"));
      });
      const auto repeated = std::ranges::adjacent_find(numbers);
      require(repeated == numbers.end(), name(repeated == numbers.end() ? 0 : *repeated - 1),
              ": the chat template drops the reasoning of earlier rounds, so this row makes several samples. Give each "
              "round a row of its own, or set earlier_reasoning to keep, mask or template.");
    }
    const Config& config = engine_.model().config();
    const int64_t most = settings_.max_length.value_or(config.size("max_position_embeddings", Config::kLargestSize));
    for (size_t index = 0; index < rows.size(); ++index) {
      const TokenRow row = read_token_row(rows[index], name(index), config.size("vocab_size"));
      require(std::ssize(row.ids) <= most, name(index), ": the sample has ", row.ids.size(), " tokens, more than ",
              settings_.max_length ? "max_length, " : "the model's context of ", most,
              ". Shorten it, or raise max_length.");
      if (rows[index].contains("manner")) taught_.remember(row.ids, rows[index]["manner"]);
      rows[index] = {{"input_ids", row.ids}, {"labels", row.labels}};
      if (!row.weights.empty()) rows[index]["weights"] = row.weights;
    }
    return rows;
  }

  Json prepare_samples(Json& call) {
    call["rows"] = tokenize(call);
    return call;
  }

  void fit_to(const Batch& batch, bool for_training) {
    EngineSettings asked = settings_.engine;
    asked.execution.offload = engine_.execution().offload;
    engine_.set_micro_batching(fit_to_batch(asked, engine_.loaded(), batch, for_training, world_));
  }

  // In parts, between which the call can be cancelled.
  Json logprobs(Json& call) {
    const std::vector<TokenRow> rows = token_rows_of(call.at("rows"));
    const LogprobsOptions options{Predict::kEveryToken, call.at("temperature"), call.at("starting_values")};
    const Batch all = batch_of(rows);
    fit_to(all, /*for_training=*/false);
    const int64_t room = tokens_to_score_at_once(engine_, std::ranges::max(all.lengths()));
    Json result = Json::array();
    for (int64_t first = 0, end = 0; first < std::ssize(rows); first = end) {
      while (end < std::ssize(rows) && all.tokens_of(end).begin - all.tokens_of(first).begin < room) ++end;
      const Batch batch = batch_of(std::span(rows).subspan(first, end - first));
      for (const Tensor& row : engine_.logprobs(batch, options).split_with_sizes(batch.lengths())) {
        require<SharedError>(row.isfinite().all().item<bool>(), "rows[", result.size(),
                             "]: a log-probability is not finite. Check the model's weights.");
        result.push_back(std::vector(row.const_data_ptr<float>(), row.const_data_ptr<float>() + row.numel() - 1));
      }
      if (world_.all().all_reduce(index_tensor({is_cancelled() ? 1 : 0})).item<bool>()) break;
    }
    world_.together(require_unchanged_mappings);
    return result;
  }

  // With `gradients`, a list for each row, the head runs wherever those are not 0. Without, the loss is SFT's.
  Json backward(Json& call) {
    require<SharedError>(trains(), "this engine trains nothing, since its tuner is none.");
    std::vector<TokenRow> rows = token_rows_of(call.at("rows"));
    std::vector<float> gradient;
    for (size_t index = 0; index < call.at("gradients").size(); ++index) {
      TokenRow& row = rows.at(index);
      for (size_t position = 1; position < row.ids.size(); ++position) {
        gradient.push_back(call["gradients"][index].at(position - 1));
        row.labels[position] = gradient.back() != 0 ? row.ids[position] : kNoLabel;
      }
      gradient.push_back(0);
    }
    const Batch batch = batch_of(rows);
    require<SharedError>(!gradient.empty() || batch.labelled() > 0, "no token of these rows carries loss.");
    require<SharedError>(gradient.empty() || engine_.loaded().dropout() == 0,
                         "a loss of your own is a function of `logprobs`, which has no dropout. Pass lora_dropout=0.");
    fit_to(batch, /*for_training=*/true);
    const BatchMetrics metrics =
        gradient.empty() ? engine_.backward(batch, Sft(batch))
                         : engine_.backward(batch, GivenGradient(at::tensor(gradient), call.at("temperature")));
    world_.together(require_unchanged_mappings);
    require<SharedError>(std::isfinite(metrics.whole_loss()), "the loss is ", metrics.whole_loss(),
                         ". Discard the gradients to go on.");
    for (const TokenRow& row : rows) taught_.backward(row.ids);
    Json result = metrics.metrics();
    result.update({{"loss", metrics.loss()}, {"tokens", batch.tokens()}});
    return result;
  }

  Json discard_gradients(Json& /*call*/) {
    engine_.discard_gradients();
    taught_.discard();
    return nullptr;
  }

  Json step(Json& call) {
    const double rate = optional_field<double>(call, "learning_rate").value_or(settings_.learning_rate);
    require<SharedError>(rate >= 0, "the learning rate is ", rate, ", but must be 0 or more.");
    const StepMetrics step = engine_.step(rate);
    taught_.step();
    generations_ = 0;
    Json metrics{{"step", engine_.updates()}, {"grad_norm", step.gradient_norm}, {"learning_rate", rate}};
    if (step.clipped_heads) metrics["clipped_heads"] = *step.clipped_heads;
    return metrics;
  }

  Json prepare_prompts(Json& call) {
    require(!call.at("rows").empty(), "there are no rows.");
    prompter_ = Prompter(worker_, engine_.loaded().folders().text, settings_.text_options);
    prompter_.add_rows(call["rows"],
                       {optional_field<bool>(call, "thinking"), false, call.at("stop_tokens"), taught_.manners()});
    call["rows"] = prompter_.list().to_json();
    return call;
  }

  // Without a seed each call draws anew, and a run that goes on from a saved state draws as it would have.
  Json generate(Json& call) {
    const PromptList list = PromptList::from_json(call.at("rows"));
    const uint64_t fresh_seed = derive(derive(settings_.engine.tuning.seed, engine_.updates()), generations_);
    Sampling sampling{.rule = {.top_k = call.at("top_k"), .top_p = call.at("top_p")},
                      .seed = optional_field<uint64_t>(call, "seed").value_or(fresh_seed),
                      .stop_ids = list.stop_ids,
                      .max_new_tokens = optional_field<int64_t>(call, "max_new_tokens"),
                      .answers_per_prompt = call.at("num_generations"),
                      .batch_size = optional_field<int64_t>(call, "batch_size")};
    sampling.rule.temperature = optional_field<double>(call, "temperature").value_or(usual_temperature(sampling));
    engine_.set_micro_batching(settings_.engine.execution);
    answers_ = engine_.generate(list.prompts, sampling, {.is_cancelled = [this] { return is_cancelled(); }});
    ++generations_;
    world_.together(require_unchanged_mappings);
    return sampling.answers_per_prompt;
  }

  Json present_answers(Json& answers_per_prompt) {
    const std::vector<Answer> answers = std::move(answers_);
    Json result = Json::array();
    for (int64_t index = 0; index < std::ssize(answers) && !is_cancelled(); ++index) {
      const int64_t prompt = index / answers_per_prompt.get<int64_t>();
      if (prompt == std::ssize(result)) {
        result.push_back({{"prompt_ids", prompter_.list().prompts[prompt].ids}, {"answers", Json::array()}});
      }
      const Answer& answer = answers[index];
      if (const Json& row = prompter_.row_of(prompt); row.contains("manner") && trains()) {
        const std::vector<int64_t>& asked = prompter_.list().prompts[prompt].ids;
        std::vector<int32_t> ids(asked.begin(), asked.end());
        ids.insert(ids.end(), answer.ids.begin(), answer.ids.end());
        taught_.remember(ids, row["manner"]);
      }
      const Json read = prompter_.read(prompt, answer);
      result.back()["answers"].push_back({{"ids", answer.ids},
                                          {"logprobs", answer.logprobs},
                                          {"text", read.at("text")},
                                          {"message", read.value("message", Json())},
                                          {"finish_reason", finish_reason(answer)}});
    }
    return result;
  }

  static fs::path folder_of(const Json& call) { return call.at("folder").get<std::string>(); }

  TextFiles text_after(const Json& manners) {
    return text_as_taught(engine_.loaded().folders(), settings_.text_options, manners, worker_);
  }

  Json prepare_save(Json& call) {
    require(trains(), "this engine has nothing to save, since its tuner is none.");
    const fs::path folder = folder_of(call);
    require(!fs::exists(folder) || (fs::is_directory(folder) && fs::is_empty(folder)), folder.string(),
            " already holds files. Name a new folder.");
    engine_.loaded().set_text(text_after(taught_.manners()));
    return call;
  }

  Json save(Json& call) {
    save_final(folder_of(call), engine_, settings_.saved_type, nullptr, world_);
    return nullptr;
  }

  Json save_state(Json& call) {
    const TrainerState state{.step = engine_.updates(),
                             .updates = engine_.updates(),
                             .best = {},
                             .manners = taught_.manners(),
                             .generations = generations_};
    save_checkpoint(folder_of(call), engine_, state, std::nullopt, {{{kWeightsKey, fingerprint_}}, nullptr}, nullptr,
                    world_);
    return nullptr;
  }

  Json prepare_load(Json& call) {
    const fs::path file = folder_of(call) / "trainer/state.json";
    require(fs::exists(file), folder_of(call).string(),
            " has no trainer/state.json, and so is no checkpoint. To start ",
            "from a saved result, give it to a new engine as its adapter or model.");
    const Json state = read_versioned(file);
    require(state.at("identity").value(kWeightsKey, fingerprint_) == fingerprint_, folder_of(call).string(),
            " was trained from other weights. Give the engine the model and adapter that its run began with.");
    if (!text_after(state.value("manners", Json::array())).has_template_of(folder_of(call))) {
      log::warning(folder_of(call).string(), " has another chat template than this engine will use and save. Give the ",
                   "engine the chat_template and template_args that its run had.");
    }
    return call;
  }

  Json load_state(Json& call) {
    const TrainerState state = load_checkpoint(folder_of(call), engine_, world_);
    taught_.restore(state.manners);
    generations_ = state.generations;
    return nullptr;
  }

  const RemoteSettings& settings_;
  LineSocket& caller_;
  World& world_;
  TextWorker worker_;
  Engine engine_;
  Prompter prompter_;  // of the latest `generate`
  std::string fingerprint_;
  int64_t id_ = 0;
  TaughtManners taught_;     // on rank 0
  int64_t generations_ = 0;  // calls of `generate` since the last step
  std::vector<Answer> answers_;
};

}  // namespace

void serve_engine(const RemoteSettings& settings, LineSocket& caller, World& world) {
  RemoteEngine(settings, caller, world).serve();
}

}  // namespace gloam
