#include "backend/cuda/graph.h"

#include "backend/cuda/api.h"

namespace moebius::cuda {
namespace {

class CudaGraph final : public Graph {
 public:
  CudaGraph(cudaGraph_t graph, Queue& queue) : queue_(queue) {
    cudaGraphExec_t executable = nullptr;
    must(cudaGraphInstantiate(&executable, graph, 0));
    executable_.reset(executable);
    must(cudaGraphUpload(executable, queue.stream_for_others()));  // or the first launch would allocate
    must(cudaStreamSynchronize(queue.stream()));
  }

  void launch() override { must(cudaGraphLaunch(executable_.get(), queue_.stream_for_others())); }

 private:
  Queue& queue_;
  Owned<cudaGraphExec_t> executable_{nullptr, cudaGraphExecDestroy};
};

}  // namespace

std::unique_ptr<Graph> capture_graph(Queue& queue, const std::function<void()>& work) {
  cudaStream_t stream = queue.stream_for_others();
  must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    // NCCL cannot end while a graph holds its communicator, even half a graph.
    cudaStreamEndCapture(stream, &graph);
    const Owned<cudaGraph_t> broken(graph, cudaGraphDestroy);
    throw;
  }
  must(cudaStreamEndCapture(stream, &graph));
  const Owned<cudaGraph_t> owner(graph, cudaGraphDestroy);
  return std::make_unique<CudaGraph>(graph, queue);
}

}  // namespace moebius::cuda
