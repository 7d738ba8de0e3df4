# The CUDA compiler and runtime, and CuTe's headers.
channels: [conda-forge, nodefaults]
dependencies:
  - cuda-version=13.0
  - cuda-nvcc=13.0
  - cuda-cudart-dev=13.0
  - cuda-cudart-static=13.0
  - cuda-driver-dev=13.0
  - cuda-cuobjdump=13.0
  - cutlass=4.3.5
