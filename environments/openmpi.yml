# A prefix of its own, since the toolchain has MPICH: the other MPI that the tests of nodes run under.
channels: [conda-forge, nodefaults]
dependencies:
  - openmpi=5.0
