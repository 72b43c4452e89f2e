#include "requests.h"

#include <dlfcn.h>

#include <cstring>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <utility>

#define OMPI_SKIP_MPICXX
#include "../common/operations.h"

namespace hvdtrain {
namespace {

namespace hvd = horovod::common;

#if HAVE_NCCL
void Check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(result));
}

// Tells Horovod's stream when the program has computed what is sent.
class ReadyEvent : public hvd::ReadyEvent {
 public:
  explicit ReadyEvent(void* stream) {
    Check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
    Check(cudaEventRecord(event_, static_cast<cudaStream_t>(stream)));
  }
  ~ReadyEvent() override { cudaEventDestroy(event_); }
  bool Ready() const override { return cudaEventQuery(event_) != cudaErrorNotReady; }
  cudaEvent_t event() const override { return event_; }

 private:
  cudaEvent_t event_;
};

constexpr bool kHasNccl = true;
#else
constexpr bool kHasNccl = false;
#endif

bool IsStaged(const Route& route) { return route.through_host || (route.stream && !kHasNccl); }

// The driver is looked up, not linked, so that a build without CUDA can serve GPUs.
void Copy(void* to, const void* from, size_t bytes, void* stream) {
  if (bytes == 0) return;
  if (!stream) return void(std::memcpy(to, from, bytes));
  static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  static auto copy = reinterpret_cast<int (*)(void*, const void*, size_t, void*)>(dlsym(driver, "cuMemcpyAsync"));
  static auto finish = reinterpret_cast<int (*)(void*)>(dlsym(driver, "cuStreamSynchronize"));
  if (!copy || !finish || copy(to, from, bytes, stream) || finish(stream)) {
    throw std::runtime_error("CUDA failed to copy a tensor between the GPU and the host");
  }
}

class Tensor : public hvd::Tensor {
 public:
  explicit Tensor(Buffer buffer) : buffer_(std::move(buffer)) {}
  const hvd::DataType dtype() const override { return hvd::DataType(buffer_.type); }
  const hvd::TensorShape shape() const override { return hvd::TensorShape(buffer_.shape); }
  const void* data() const override { return buffer_.data; }
  int64_t size() const override { return shape().num_elements() * hvd::DataType_Size(dtype()); }

  // Stand for new host memory from now on.
  void Stage() {
    staged_.reset(new char[size()]);
    buffer_.data = staged_.get();
  }

 private:
  Buffer buffer_;
  std::unique_ptr<char[]> staged_;
};

// Horovod keeps one of these for each device, for as long as it runs.
class FusionBuffer : public hvd::PersistentBuffer {
 public:
  FusionBuffer(int device, int64_t bytes) {
    if (device == CPU_DEVICE_ID) {
      data_.reset(::operator new(bytes), [](void* data) { ::operator delete(data); });
      return;
    }
#if HAVE_NCCL
    void* data;
    Check(cudaSetDevice(device));
    Check(cudaMalloc(&data, bytes));
    data_.reset(data, cudaFree);
#endif
  }
  const void* AccessData(std::shared_ptr<hvd::OpContext>) const override { return data_.get(); }

 private:
  std::shared_ptr<void> data_;
};

class Context : public hvd::OpContext {
 public:
  Context(int device, std::shared_ptr<Tensor> output) : device_(device), output_(std::move(output)) {}

  hvd::Status AllocatePersistent(int64_t bytes, std::shared_ptr<hvd::PersistentBuffer>* buffer) override {
    try {
      *buffer = std::make_shared<FusionBuffer>(device_, bytes);
      return hvd::Status::OK();
    } catch (const std::exception& error) {
      return hvd::Status::UnknownError(error.what());
    }
  }

  hvd::Status AllocateOutput(hvd::TensorShape shape, std::shared_ptr<hvd::Tensor>* output,
                             std::shared_ptr<hvd::ReadyEvent>*) override {
    if (shape != output_->shape()) {
      return hvd::Status::InvalidArgument(
          "an allgather was compiled for a result of shape " + output_->shape().DebugString() + ", and the ranks sent " +
          shape.DebugString() + "; under XLA its length may depend on the shapes of the function's arguments alone");
    }
    *output = output_;
    return hvd::Status::OK();
  }

  hvd::Status AllocateZeros(int64_t, hvd::DataType, std::shared_ptr<hvd::Tensor>*) override {
    return hvd::Status::PreconditionError("Horovod's join does not work inside XLA");
  }

  hvd::Framework framework() const override { return hvd::Framework::XLA; }

 private:
  int device_;
  std::shared_ptr<Tensor> output_;
};

struct Pending {
  void* destination;
  std::shared_ptr<Tensor> output;
  std::future<hvd::Status> status;
};

// With NCCL, `status` comes as soon as the collective is launched. Whatever the program does next must wait for its end.
void FollowOnStream([[maybe_unused]] const hvd::Status& status, [[maybe_unused]] const Route& route) {
#if HAVE_NCCL
  if (status.event.event) Check(cudaStreamWaitEvent(static_cast<cudaStream_t>(route.stream), *status.event.event, 0));
#endif
}

// By name. Tokens see to it that no name is under way twice.
class Table {
 public:
  void Put(const std::string& name, Pending pending) {
    std::lock_guard<std::mutex> guard(mutex_);
    entries_[name] = std::move(pending);
  }

  Pending Take(const std::string& name) {
    std::lock_guard<std::mutex> guard(mutex_);
    auto entry = entries_.extract(name);
    if (!entry) throw std::runtime_error(name + " is awaited, but was not started");
    return std::move(entry.mapped());
  }

  // A program that fails frees its buffers, so Horovod must be done with all of them first.
  [[noreturn]] void Fail(const std::string& reason, const Route& route) {
    std::lock_guard<std::mutex> guard(mutex_);
    for (auto& [name, pending] : std::exchange(entries_, {})) FollowOnStream(pending.status.get(), route);
    throw std::runtime_error(reason);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Pending> entries_;
};

Table& table = *new Table;

}  // namespace

void Start(const Request& request, const Route& route) {
  auto input = std::make_shared<Tensor>(request.sent);
  bool in_place = request.kind == Kind::kAllreduce || request.kind == Kind::kBroadcast;
  auto output = in_place ? input : std::make_shared<Tensor>(request.received);
  int device = CPU_DEVICE_ID;
  hvd::ReadyEventList ready;
  if (IsStaged(route)) {
    input->Stage();
    if (!in_place) output->Stage();
    Copy(const_cast<void*>(input->data()), request.sent.data, input->size(), route.stream);
  } else if (route.stream) {
#if HAVE_NCCL
    cudaPointerAttributes attributes;
    Check(cudaPointerGetAttributes(&attributes, route.token));
    Check(cudaSetDevice(device = attributes.device));
    ready.AddReadyEvent(std::make_shared<ReadyEvent>(route.stream));
#endif
  }

  auto context = std::make_shared<Context>(device, output);
  auto promise = std::make_shared<std::promise<hvd::Status>>();
  Pending pending{request.received.data, output, promise->get_future()};
  auto done = [promise](const hvd::Status& status) { promise->set_value(status); };
  auto enqueue = [&, &name = request.name, set = request.process_set, reduction = hvd::ReduceOp(request.argument)] {
    switch (request.kind) {
      case Kind::kAllreduce:
        return hvd::EnqueueTensorAllreduce(context, input, output, ready, name, device, done, reduction, 1, 1, set);
      case Kind::kAllgather:
        return hvd::EnqueueTensorAllgather(context, input, ready, name, device, done, set);
      case Kind::kReducescatter:
        return hvd::EnqueueTensorReducescatter(context, input, output, ready, name, device, done, reduction, set);
      default:
        return hvd::EnqueueTensorBroadcast(context, input, output, request.argument, ready, name, device, done, set);
    }
  };
  hvd::Status status = hvd::CheckInitialized();
  if (status.ok()) status = enqueue();
  if (!status.ok()) table.Fail(status.reason(), route);
  table.Put(request.name, std::move(pending));
}

void Await(const std::string& name, const void* received, const Route& route) {
  Pending pending = table.Take(name);
  hvd::Status status = pending.status.get();
  if (!status.ok()) table.Fail(status.reason(), route);
  FollowOnStream(status, route);
  if (pending.output->size() && received != pending.destination) {
    table.Fail("XLA moved the buffer of " + name + " while it was under way; set jit_compile=False", route);
  }
  if (IsStaged(route)) Copy(pending.destination, pending.output->data(), pending.output->size(), route.stream);
}

std::vector<int64_t> AllgatherNumber(int64_t value, const std::string& name) {
  std::vector<int64_t> values(hvd::horovod_size());
  Buffer own{&value, hvd::HOROVOD_INT64, {1}}, all{values.data(), hvd::HOROVOD_INT64, {int64_t(values.size())}};
  Start({Kind::kAllgather, name, 0, own, all}, {});
  Await(name, all.data, {});
  return values;
}

}  // namespace hvdtrain

// Python calls this before it adds a process set, and it needs no TensorFlow, which would start CUDA. The patch
// `process-sets-at-any-time` knows the name. Every rank must call.
extern "C" bool horovod_allow_process_sets() {
  try {
    hvdtrain::AllgatherNumber(0, "allow_process_sets");
    return true;
  } catch (const std::exception&) {
    return false;
  }
}
