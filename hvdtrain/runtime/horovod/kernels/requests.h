// Collectives on buffers that XLA owns, sent through Horovod's queue. CPUs and GPUs differ only in a `Route`.
//
// Everything here throws std::runtime_error.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace hvdtrain {

enum class Kind : int64_t { kAllreduce, kAllgather, kReducescatter, kBroadcast };

struct Buffer {
  void* data;
  int type;  // a horovod::common::DataType
  std::vector<int64_t> shape;
};

struct Request {
  Kind kind;
  std::string name;
  int argument;            // Horovod's number of the reduction, or the root of a broadcast
  Buffer sent, received;  // the same memory in an allreduce and a broadcast
  int process_set = 0;
};

// Where a program's buffers are, and how they reach the other ranks.
struct Route {
  void* stream = nullptr;        // the program's CUDA stream, if it runs on a GPU
  const void* token = nullptr;  // any of its buffers that is not empty
  bool through_host = false;     // MPI carries a copy, in place of NCCL
};

// Returns without waiting for other ranks. The buffers must be left alone until `Await`.
void Start(const Request& request, const Route& route);

// With NCCL, the host waits only until all ranks have launched the collective, and the stream waits for its end.
void Await(const std::string& name, const void* received, const Route& route);

// The `value` of every rank, in rank order. It blocks.
std::vector<int64_t> AllgatherNumber(int64_t value, const std::string& name = "shapes");

}  // namespace hvdtrain
