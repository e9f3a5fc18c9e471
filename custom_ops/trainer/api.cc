// The C interface. No exception crosses it.
#include "host/exporting.h"
// The line above decides how the header's functions are exported.
#include <cfloat>
#include <cstring>
#include <mutex>

#include "include/onnx_poolgrad.h"
#include "trainer/batch.h"
#include "trainer/state_file.h"
#include "trainer/stepper.h"

using namespace poolgrad;
using namespace poolgrad::trainer;

struct PoolGradTrainer {
  PoolGradTrainer(const OrtApiBase& runtime, Path path, int threads)
      : folder(std::move(path)),
        environment(runtime),
        bundle(reading(folder / kManifestFile,
                       [](std::istream& stream) { return Bundle(read_some(stream, uint64_t{1} << 28)); })),
        state(reading(folder / kStateFile, [&](std::istream& stream) { return StateFile(bundle, stream); })),
        frozen(folder / kFrozenFile, File::Mode::Read),
        sessions(environment, bundle, folder, threads),
        stepper(bundle, sessions) {
    for (const auto& file : bundle.files) bundle.verify(folder, file.first);
    bundle.attach(frozen.map());
    for (const Stored& stored : bundle.state) {
      const Tensor& tensor = *stored.tensor;
      if (tensor.data) stepper.widen_bounds(stored, stored.range.check(stored.name, tensor));
    }
    for (const Json& name : bundle.facts["weights"].items()) {
      const Tensor& tensor = bundle.tensor("state:" + name.string());
      if (!tensor.data) fail("the state lacks the weight ", quoted_name(name.string()));
      weights.push_back({name.string().c_str(), tensor.type, tensor.dims.data(), tensor.dims.size(), nullptr,
                         tensor.bytes});
    }
    for (const Input& input : bundle.inputs) {
      const auto& dims = input.dims;
      inputs.push_back({input.name.c_str(), input.type, dims ? dims->data() : nullptr,
                        dims ? dims->size() : 0, nullptr, 0});
    }
    sessions.open(bundle.graph("decide"));  // It is small, and shows if onnxruntime is too old.
  }

  const Stored& weight(const std::string& name, size_t bytes) const {
    const auto is_it = [&](const auto& each) { return each.name == name; };
    const auto found = std::find_if(bundle.state.begin(), bundle.state.end(), is_it);
    if (found == bundle.state.end() || std::none_of(weights.begin(), weights.end(), is_it)) {
      fail("training changes no weight called ", quoted_name(name));
    }
    if (bytes != found->tensor->bytes) {
      fail(quoted_name(name), " has ", static_cast<int64_t>(found->tensor->bytes), " bytes, not ",
           static_cast<int64_t>(bytes));
    }
    return *found;
  }

  void infer(const Graph& graph) {
    if (bundle.graphs.count("round")) sessions.run(bundle.graph("round"));
    sessions.run(graph);
  }

  std::mutex mutex;
  const Path folder;
  Environment environment;
  Bundle bundle;
  StateFile state;
  File frozen;
  Sessions sessions;
  Stepper stepper;
  std::vector<PoolGradTensor> inputs, weights;
};

namespace {

constexpr int kMostThreads = 1024;
constexpr double kConstantSchedule = 0, kFunctionSchedule = 3;

thread_local char last_error[2048];  // not on the heap, which may be what failed

template <class Body>
int attempt(Body body) noexcept {
  const auto note = [](const char* cause) {
    std::snprintf(last_error, sizeof last_error, "%s", cause);
    return 1;
  };
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    return note("out of memory");
  } catch (const std::exception& error) {
    return note(error.what());
  } catch (...) {
    return note("unknown exception");
  }
}

template <class T>
T* required(T* pointer, const char* name) {
  if (!pointer) fail("the argument `", name, "` is NULL");
  return pointer;
}

template <class Body>
int in_turn(PoolGradTrainer* trainer, Body body) noexcept {
  return attempt([&] {
    const std::lock_guard<std::mutex> lock(required(trainer, "trainer")->mutex);
    trainer->stepper.check_whole();
    body(*trainer);
  });
}

// For a call that runs graphs. Their results go back to the arena when it ends.
template <class Body>
int running(PoolGradTrainer* trainer, Body body) noexcept {
  return in_turn(trainer, [&](PoolGradTrainer& own) {
    const auto drop = [](Sessions* sessions) { sessions->drop_results(); };
    const std::unique_ptr<Sessions, decltype(drop)> guard(&own.sessions, drop);
    own.frozen.check_mapping();
    body(own);
  });
}

void hand_out(const std::vector<PoolGradTensor>& tensors, const PoolGradTensor** list, size_t* count) {
  *required(count, "count") = tensors.size();
  *required(list, "list") = tensors.data();
}

}  // namespace

PoolGradTrainer* poolgrad_open(const OrtApiBase* runtime, const char* bundle, int threads) {
  std::unique_ptr<PoolGradTrainer> trainer;
  attempt([&] {
    if (threads < 0 || threads > kMostThreads) fail("threads is ", threads, ", expected 0 to ", kMostThreads);
    if (!*required(bundle, "bundle")) fail("the bundle's path is empty");
    const Path folder = std::filesystem::absolute(std::filesystem::u8path(bundle));
    if (std::error_code ignored; !std::filesystem::is_directory(folder, ignored)) {
      fail(shown(folder), " is not a folder; `onnx-poolgrad bundle` makes one");
    }
    trainer = std::make_unique<PoolGradTrainer>(*required(runtime, "runtime"), folder, threads);
  });
  return trainer.release();
}

void poolgrad_close(PoolGradTrainer* trainer) { delete trainer; }

const char* poolgrad_last_error(void) { return last_error; }

int poolgrad_feed(PoolGradTrainer* trainer, const char* name, int onnx_type, const int64_t* dims, size_t rank,
                  const void* data) {
  return in_turn(trainer,
                 [&](auto& own) { feed(own.bundle, required(name, "name"), onnx_type, dims, rank, data); });
}

int poolgrad_step(PoolGradTrainer* trainer, float* loss) {
  return running(trainer, [&](PoolGradTrainer& own) {
    const double found = own.stepper.step(check_batch(own.bundle, nullptr));
    if (loss) *loss = static_cast<float>(found);
  });
}

int poolgrad_evaluate(PoolGradTrainer* trainer, float* loss, float* accuracy) {
  return running(trainer, [&](PoolGradTrainer& own) {
    const Graph& graph = own.bundle.graph("evaluate");
    const std::vector<double> divisors = own.stepper.divisors(check_batch(own.bundle, nullptr), false);
    if (std::all_of(divisors.begin(), divisors.end(), [](double divisor) { return divisor == 0; })) {
      fail("the batch has no loss: none of its labels counts");
    }
    own.infer(graph);
    if (loss) *loss = static_cast<float>(graph.outputs.at(0).tensor->get());
    if (accuracy)
      *accuracy = graph.outputs.size() > 1 ? static_cast<float>(graph.outputs[1].tensor->get()) : NAN;
  });
}

int poolgrad_predict(PoolGradTrainer* trainer, const PoolGradTensor** outputs, size_t* count) {
  thread_local std::map<std::string, Tensor> copies;
  thread_local std::vector<PoolGradTensor> list;
  return running(trainer, [&](PoolGradTrainer& own) {
    const Graph& graph = own.bundle.graph("predict");
    check_batch(own.bundle, &graph);
    own.infer(graph);
    list.clear();
    copies.clear();
    for (const Json& entry : own.bundle.facts["predictions"].items()) {
      const Tensor& result = own.bundle.tensor(entry["from"].string());
      auto& [name, copy] = *copies.try_emplace(entry["name"].string()).first;
      copy.become_view_of(result);
      copy.allocate();
      copy.copy_from(result);
      list.push_back({name.c_str(), copy.type, copy.dims.data(), copy.dims.size(), copy.data, copy.bytes});
    }
    hand_out(list, outputs, count);
  });
}

int poolgrad_save(PoolGradTrainer* trainer) {
  return in_turn(trainer, [](PoolGradTrainer& own) { own.state.save(own.folder); });
}

int poolgrad_inputs(PoolGradTrainer* trainer, const PoolGradTensor** inputs, size_t* count) {
  return in_turn(trainer, [&](PoolGradTrainer& own) { hand_out(own.inputs, inputs, count); });
}

int poolgrad_weights(PoolGradTrainer* trainer, const PoolGradTensor** weights, size_t* count) {
  return in_turn(trainer, [&](PoolGradTrainer& own) { hand_out(own.weights, weights, count); });
}

int poolgrad_get_weight(PoolGradTrainer* trainer, const char* name, void* data, size_t bytes) {
  return in_turn(trainer, [&](PoolGradTrainer& own) {
    own.weight(required(name, "name"), bytes)
        .tensor->view()
        .copy(static_cast<char*>(required(data, "data")), bytes);
  });
}

int poolgrad_set_weight(PoolGradTrainer* trainer, const char* name, const void* data, size_t bytes) {
  return in_turn(trainer, [&](PoolGradTrainer& own) {
    const Stored& stored = own.weight(required(name, "name"), bytes);
    Tensor given;
    given.become_view_of(*stored.tensor);
    given.allocate();
    std::memcpy(given.data, required(data, "data"), bytes);
    own.stepper.widen_bounds(stored, stored.range.check(stored.name, given));
    stored.tensor->copy_from(given);
    for (Tensor* follower : stored.followers) follower->copy_from(given);
  });
}

int poolgrad_set_learning_rate(PoolGradTrainer* trainer, float rate) {
  return in_turn(trainer, [&](PoolGradTrainer& own) {
    if (!(rate >= 0 && rate <= FLT_MAX)) {
      fail("the learning rate is ", decimal(rate), ", expected a finite number of at least 0");
    }
    own.bundle.tensor("state:learning_rate").set(rate);
    // The host now plays the part of the function that Python was given.
    Tensor& schedule = own.bundle.tensor("state:recipe/schedule");
    if (schedule.get() == kFunctionSchedule) schedule.set(kConstantSchedule);
  });
}

int poolgrad_steps(PoolGradTrainer* trainer, int64_t* steps) {
  return in_turn(trainer, [&](PoolGradTrainer& own) {
    *required(steps, "steps") = static_cast<int64_t>(own.bundle.tensor("state:recipe/steps").get());
  });
}
