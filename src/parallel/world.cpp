#include "parallel/world.h"

#include <c10/util/Logging.h>

#include <map>
#include <numeric>
#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/log.h"
#include "base/machine.h"
#include "base/random.h"
#include "base/stop_signals.h"
#include "device/gpu.h"
#include "parallel/device_channel.h"
#include "parallel/gloo.h"
#include "parallel/loopback.h"
#include "parallel/meeting.h"
#include "parallel/watchdog.h"

namespace gloam {
namespace {

const std::string kApart = "apart";  // set if the ranks do not all share one loopback

// c10d logs a stack trace for every broken connection, which buries the one message that says why it broke.
void silence_torch() {
  if (!environment("TORCH_CPP_LOG_LEVEL")) FLAGS_caffe2_log_level = c10::GLOG_FATAL;
}

Store open_store(const Launch& launch, bool serve, std::chrono::milliseconds timeout) {
  if (serve && launch.master == kLoopback) return host_loopback_store(launch.port, timeout);
  c10d::TCPStoreOptions options;
  options.port = launch.port;
  options.isServer = serve;
  options.waitWorkers = false;
  options.timeout = timeout;
  try {
    return c10::make_intrusive<c10d::TCPStore>(launch.master, options);
  } catch (const c10::Error& error) {
    fail("rank ", launch.rank, serve ? " cannot listen on " : " cannot reach rank 0 at ", launch.master, ":",
         launch.port, ". Check MASTER_ADDR and MASTER_PORT. ", message_of(error));
  }
}

void require_all_joined(const std::vector<int>& absent, const Launch& launch, double timeout_seconds) {
  std::vector<std::string> names;
  names.reserve(absent.size());
  for (const int rank : absent) names.push_back(concat("rank ", rank));
  require(absent.empty(), "timed out after ", timeout_seconds, " seconds waiting for ", list_some(names),
          " to join at ", launch.master, ":", launch.port, ". Check that every rank was started, or raise --timeout.");
}

void claim_rank(c10d::Store& store, const Launch& launch) {
  require(store.add(concat("claim/", launch.rank), 1) == 1, "two processes are rank ", launch.rank, " at ",
          launch.master, ":", launch.port, ". Give each its own RANK, and each run its own MASTER_PORT.");
  const std::string size = std::to_string(launch.size);
  const std::string agreed = store.compareSet("size", "", size);
  require(agreed == size, "this run has ", size, " ranks by one count and ", agreed,
          " ranks by another. Give all the same WORLD_SIZE.");
}

// Each rank's machine, once all have joined.
std::vector<std::string> gather_hosts(c10d::Store& store, const Launch& launch, Watchdog& watchdog,
                                      double timeout_seconds) {
  store.set(concat("host/", launch.rank), host_name());
  const std::string loopback = loopback_identity();
  if (store.compareSet("loopback", "", loopback) != loopback) store.add(kApart, 1);
  store.add("joined", 1);
  const auto all_joined = [&] {
    watchdog.heed_failure();
    return store.add("joined", 0) >= launch.size;
  };
  wait_until(all_joined, timeout_seconds);
  require_all_joined(ranks_without(store, "host/", launch.size), launch, timeout_seconds);
  std::vector<std::string> hosts;
  hosts.reserve(launch.size);
  for (int rank = 0; rank < launch.size; ++rank) hosts.push_back(store.get_to_str(concat("host/", rank)));
  return hosts;
}

// For ranks that had to meet on every address to learn that they are on one machine. Returns their new store, once
// none of them needs the old one.
Store move_to_loopback(c10d::Store& old, Launch& launch, std::chrono::milliseconds timeout) {
  launch.master = kLoopback;
  if (launch.rank > 0) {
    launch.port = static_cast<uint16_t>(std::stoi(old.get_to_str("port")));
    const Store store = open_store(launch, /*serve=*/false, timeout);
    store->set(concat("moved/", launch.rank), std::string("yes"));
    return store;
  }
  const auto store = host_loopback_store(/*port=*/0, timeout);
  launch.port = store->getPort();
  old.set("port", std::to_string(launch.port));
  for (int rank = 1; rank < launch.size; ++rank) store->wait({concat("moved/", rank)});
  return store;
}

DeviceChannels channels_of(const Store& store, const Group& group) {
  const auto channel = [&](const char* name) {
    const Store keys = c10::make_intrusive<c10d::PrefixStore>(name, store);
    return std::make_shared<DeviceChannel>(gpu()->device(), [keys, rank = group.rank(), size = group.size()] {
      return gpu()->module().connect(keys, static_cast<int>(rank), static_cast<int>(size));
    });
  };
  return {channel("collectives"), channel("upward"), channel("downward")};
}

}  // namespace

struct World::Connection {
  int rank = 0;  // known before the ranks are connected
  Store store;
  Connector connect;
  std::unique_ptr<Watchdog> watchdog;
  std::map<std::vector<int64_t>, Group> groups;
  int64_t meetings = 0;
  std::chrono::milliseconds timeout{};
  bool connects_gpus = false;
};

World::World() = default;

World::World(Launch launch, double timeout_seconds) : connection_(std::make_unique<Connection>()) {
  const std::chrono::milliseconds timeout(std::llround(timeout_seconds * 1000));
  Connection& link = *connection_;
  link.rank = launch.rank;
  link.timeout = timeout;
  silence_torch();
  survive_broken_pipes();
  Store store = open_store(launch, launch.rank == 0 && launch.rank_hosts_store, timeout);
  const Meeting meeting = find_meeting(*store, launch, timeout_seconds);
  const auto settle_at_store = [&] {
    link.store = c10::make_intrusive<c10d::PrefixStore>(meeting.prefix, store);
    link.watchdog = std::make_unique<Watchdog>(
        c10::make_intrusive<c10d::PrefixStore>(meeting.prefix, open_store(launch, /*serve=*/false, timeout)), launch);
  };
  settle_at_store();
  // Not through the watchdog, so that a stray rank fails alone.
  require(!link.store->check({"begun"}), "another run is under way at ", launch.master, ":", launch.port,
          ". Give each run its own MASTER_PORT.");
  try {
    require_all_joined(meeting.absent, launch, timeout_seconds);
    claim_rank(*link.store, launch);
    const std::vector<std::string> hosts = gather_hosts(*link.store, launch, *link.watchdog, timeout_seconds);
    machine_leader_ = std::ranges::find(hosts, hosts[launch.rank]) - hosts.begin();
    ranks_on_machine_ = std::ranges::count(hosts, hosts[launch.rank]);
    rank_on_machine_ = std::count(hosts.begin(), hosts.begin() + launch.rank, hosts[launch.rank]);
    const bool together = !link.store->check({kApart});
    if (together && launch.rank_hosts_store && launch.master != kLoopback) {
      store = move_to_loopback(*link.store, launch, timeout);
      settle_at_store();
    }
    // NCCL's sockets would pass over the loopback for any other interface.
    if (together) setenv("NCCL_SOCKET_IFNAME", "=lo", /*replace=*/0);
    link.store->add("begun", 1);
    link.watchdog->start(hosts);
    link.connect = gloo_connector(together ? kLoopback : launch.master, timeout);
    all_ = link.connect(c10::make_intrusive<c10d::PrefixStore>("all", link.store), launch.rank, launch.size);
  } catch (const std::exception& error) {
    abort(error, 1);
  }
}

World::~World() = default;

void World::open_gpus(bool required) {
  try {
    open_gpu(rank_on_machine_);
  } catch (const std::exception& error) {
    if (required) throw;
    log::warning("this run computes on the CPU, since ", message_of(error));
  }
  require_agreement({{"having a GPU that works", gpu() != nullptr}});
  if (!connection_ || gpu() == nullptr) return;
  // NCCL refuses two ranks on one card. Its number would not tell: a launcher may show each rank only its own, as 0.
  const std::vector<std::string> gpus = all_.all_gather(concat(machine_leader_, "/", gpu()->facts().uuid));
  if (std::set(gpus.begin(), gpus.end()).size() < gpus.size()) {
    log::warning("some ranks share a GPU, so their tensors travel through the host. Start one rank for each GPU.");
    return;
  }
  Connection& link = *connection_;
  link.connects_gpus = true;
  link.watchdog->watch_gpus(link.timeout);
  all_.set_device_channels(channels_of(c10::make_intrusive<c10d::PrefixStore>("all", link.store), all_));
}

Group World::group_of(const std::vector<int64_t>& members) {
  if (members.size() == 1) return {};
  if (std::ssize(members) == size()) return all_;
  Connection& link = *connection_;
  if (!link.groups.contains(members)) {
    const auto store = c10::make_intrusive<c10d::PrefixStore>(concat("group/", derive(0, join(members))), link.store);
    const auto own = std::ranges::find(members, rank()) - members.begin();
    Group group = link.connect(store, static_cast<int>(own), static_cast<int>(members.size()));
    if (link.connects_gpus) group.set_device_channels(channels_of(store, group));
    link.groups.emplace(members, group);
  }
  return link.groups.at(members);
}

void World::meet() {
  if (!connection_) return;
  Connection& link = *connection_;
  const int64_t arrivals = ++link.meetings * size();
  link.store->add("arrivals", 1);
  Pending([&] { wait_until([&] { return link.store->add("arrivals", 0) >= arrivals; }); }).wait();
}

void World::together(const std::function<void()>& work) {
  std::string failure;
  try {
    work();
  } catch (const std::exception& error) {
    failure = message_of(error);
  }
  meet();
  for (const std::string& report : all_.all_gather(to_line(failure))) {
    const auto message = Json::parse(report).get<std::string>();
    require<SharedError>(message.empty(), message);
  }
}

Json World::from_leader(const std::function<Json()>& work) {
  const std::string result = leads() ? to_line(work()) : "";
  meet();
  return Json::parse(all_.all_gather(result).front());
}

void World::machine_leaders_first(const std::function<void()>& work) {
  if (leads_machine()) work();
  meet();
  if (!leads_machine()) work();
  meet();
}

void World::require_agreement(const Json& facts) const {
  const std::vector<std::string> reports = all_.all_gather(to_line(facts));
  const Json first = Json::parse(reports.front());
  for (size_t other = 1; other < reports.size(); ++other) {
    const Json theirs = Json::parse(reports[other]);
    for (const auto& item : first.items()) {
      const Json value = theirs.value(item.key(), Json());
      require(value == item.value(), "rank 0 and rank ", other, " differ in ", item.key(), ": ", excerpt(item.value()),
              " against ", excerpt(value), ". Every rank needs the same command, model and data.");
    }
  }
}

void World::leave() {
  if (!connection_) return;
  meet();
  Connection& link = *connection_;
  link.watchdog.reset();
  link.store->add("departures", 1);
  constexpr double kGraceSeconds = 10;  // rank 0 may host the store, and so goes last
  if (leads()) wait_until([&] { return link.store->add("departures", 0) == size(); }, kGraceSeconds);
}

void World::abort(const std::exception& error, int status) {
  Watchdog& watchdog = *connection_->watchdog;
  const bool in_exchange = dynamic_cast<const CommunicationError*>(&error) != nullptr ||
                           dynamic_cast<const c10::DistError*>(&error) != nullptr;
  const std::string cause = concat(message_of(error), " (rank ", connection_->rank, " on ", host_name(), ")");
  if (in_exchange) watchdog.fail_after_roll_call(cause, status);
  watchdog.fail(cause, status);
}

std::string message_of(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return "out of memory. `gloam plan` with the same options shows what a run needs, and the layouts that fit.";
  }
  // LibTorch's own text advises settings of its allocator, which gloam has made.
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) {
    return "the GPU is out of memory. Lower --micro-batch-tokens or --max-length, or name more in --offload. `gloam "
           "plan` with "
           "the same options and --device-memory lists the layouts that fit, and nvidia-smi what else holds the card.";
  }
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

}  // namespace gloam
