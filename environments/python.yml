# A prefix of its own: the end-to-end tests' runner, reference model and clients, and what draws figures.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - transformers=5.17
  - tiktoken=0.12
  - pytest=9.1
  - pytest-xdist=3.8
  - openai=2.29
  - prometheus_client=0.26
  - selenium=4.51
  - matplotlib-base=3.10
  - loguru=0.7
  - psutil=7
  - pip
  # conda-forge's build refuses transformers 5. What this needs is above.
  - pip:
      - compressed-tensors==0.21.0
