// The two custom calls that an XLA program makes for a collective, on a CPU and on a GPU.
#include <stdexcept>

#include "../common/message.h"
#include "requests.h"
#include "xla/ffi/api/ffi.h"

namespace hvdtrain {
namespace {

namespace ffi = xla::ffi;
namespace hvd = horovod::common;

hvd::DataType TypeOf(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::U8: return hvd::HOROVOD_UINT8;
    case ffi::S8: return hvd::HOROVOD_INT8;
    case ffi::S32: return hvd::HOROVOD_INT32;
    case ffi::S64: return hvd::HOROVOD_INT64;
    case ffi::BF16: return hvd::HOROVOD_BFLOAT16;
    case ffi::F16: return hvd::HOROVOD_FLOAT16;
    case ffi::F32: return hvd::HOROVOD_FLOAT32;
    case ffi::F64: return hvd::HOROVOD_FLOAT64;
    default: throw std::runtime_error("a tensor of this type cannot cross ranks");
  }
}

Buffer BufferOf(const ffi::AnyBuffer& buffer) {
  auto shape = buffer.dimensions();
  return {buffer.untyped_data(), TypeOf(buffer), {shape.begin(), shape.end()}};
}

// Python knows by these words that a program failed while it ran, and must not be run again without XLA.
template <class Action>
ffi::Error Reporting(Action action) {
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("a collective failed: ") + error.what());
  }
}

using Result = ffi::Result<ffi::AnyBuffer>;

// The first argument is also the result `received` or, where the two differ in shape, `held`.
ffi::Error OnStart(void* stream, ffi::AnyBuffer sent, ffi::RemainingArgs, Result received, Result, Result token,
                   std::string_view name, bool through_host, int64_t kind, int64_t argument, int64_t process_set) {
  return Reporting([&] {
    Request request{Kind(kind), std::string(name), int(argument), BufferOf(sent), BufferOf(*received), int(process_set)};
    Start(request, {stream, token->untyped_data(), through_host});
  });
}

ffi::Error OnAwait(void* stream, ffi::RemainingArgs, Result received, Result token, std::string_view name,
                   bool through_host) {
  return Reporting(
      [&] { Await(std::string(name), received->untyped_data(), {stream, token->untyped_data(), through_host}); });
}

template <class Binding>
auto BindStart(Binding binding) {
  return std::move(binding)
      .template Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .template Ret<ffi::AnyBuffer>()
      .template Ret<ffi::AnyBuffer>()
      .template Ret<ffi::AnyBuffer>()
      .template Attr<std::string_view>("name")
      .template Attr<bool>("through_host")
      .template Attr<int64_t>("kind")
      .template Attr<int64_t>("argument")
      .template Attr<int64_t>("process_set");
}

template <class Binding>
auto BindAwait(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .template Ret<ffi::AnyBuffer>()
      .template Ret<ffi::AnyBuffer>()
      .template Attr<std::string_view>("name")
      .template Attr<bool>("through_host");
}

auto WithStream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>(); }
auto start_on_cpu = [](auto... given) { return OnStart(nullptr, given...); };
auto await_on_cpu = [](auto... given) { return OnAwait(nullptr, given...); };

XLA_FFI_DEFINE_HANDLER(kStartOnCpu, start_on_cpu, BindStart(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER(kAwaitOnCpu, await_on_cpu, BindAwait(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER(kStartOnGpu, OnStart, BindStart(WithStream()));
XLA_FFI_DEFINE_HANDLER(kAwaitOnGpu, OnAwait, BindAwait(WithStream()));
XLA_FFI_REGISTER_HANDLER(XLA_FFI_GetApi(), "hvdtrain_start", "Host", kStartOnCpu);
XLA_FFI_REGISTER_HANDLER(XLA_FFI_GetApi(), "hvdtrain_await", "Host", kAwaitOnCpu);
XLA_FFI_REGISTER_HANDLER(XLA_FFI_GetApi(), "hvdtrain_start", "CUDA", kStartOnGpu);
XLA_FFI_REGISTER_HANDLER(XLA_FFI_GetApi(), "hvdtrain_await", "CUDA", kAwaitOnGpu);

}  // namespace
}  // namespace hvdtrain
